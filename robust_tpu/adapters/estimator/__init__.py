"""Estimator, TPUEstimator and MonitoredSession."""
