"""Runs the supervisor's own deciding code on a virtual clock, with made-up jobs and storage."""
