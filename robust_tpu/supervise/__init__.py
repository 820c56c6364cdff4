"""Watching a training command from outside, and restarting it.

During an attempt, `attempt.AttemptRunner` repeats these steps:

1. `sources` reads heartbeats from the `channel`, and lists the model folder. What it finds are `events`.
2. `state.AttemptState.apply` takes in each event.
3. `judge.judge` reads the state, and returns an action for the runner, or the attempt's `outcomes.Ending`.

After an attempt, `supervisor.Supervisor` takes these:

1. `attempt_records.attempt` turns the state and the ending into a record.
2. `policy.decide` reads that record and the journal's earlier ones, and chooses between a restart and giving up.
3. `job_folder.JobFolder` adds the record to the journal.

A module that says "No I/O" reads no clock either, so that it can be tested on a virtual one.
"""
