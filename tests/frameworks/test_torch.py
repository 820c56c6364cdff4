"""PyTorch, which has an environment of its own."""

import pytest

from tests.support import processes

from . import scripts

pytestmark = pytest.mark.stacks("current")
PYTHON = processes.ROOT / ".venvs" / "torch" / "bin" / "python"


def test_the_step_goes_on_from_a_checkpoint_and_blocked_input_and_nan_are_named(job):
    script = """
        import torch
        class Data(torch.utils.data.IterableDataset):
            def __iter__(self):
                for number in range(30):
                    if (attempt, number) == (1, 25):
                        hang()
                    yield torch.full([2], torch.nan if number == 29 else 1.0)
        network = torch.nn.Linear(2, 1)
        optimizer = torch.optim.AdamW(network.parameters())
        if attempt == 2:
            optimizer.load_state_dict(torch.load(model / "step-20"))
        for number, batch in enumerate(torch.utils.data.DataLoader(Data()), 1):
            network(batch).sum().backward()
            optimizer.step()
            if (attempt, number) == (1, 20):
                torch.save(optimizer.state_dict(), model / "step-20")
    """
    result = job.run([PYTHON, job.python(script)[1]], "--step-timeout", 2, "--stop-on-nan")
    assert (result.returncode, job.logged("outcome")) == (65, ["stalled", "bad data"]), result.stderr
    assert (job.logged("first_step"), job.logged("last_step")) == ([1, 21], [25, 50])
    assert "waiting for input" in job.logged("cause")[0]
    assert "the loss is NaN at step 50" in job.logged("cause")[1]


def test_only_a_count_that_an_optimizer_keeps_is_a_step(tmp_path):
    code = """
        import gc, torch
        from robust_tpu.watch.implicit import watchdog
        def make(kind, **options):
            return kind([torch.nn.Parameter(torch.ones(2)) for _ in range(2)], lr=0.1, **options)
        def train(optimizer, steps, parameter=0):
            for _ in range(steps):
                optimizer.zero_grad()
                optimizer.param_groups[0]["params"][parameter].sum().backward()
                optimizer.step()
        def show(case):
            print(json.dumps(f"{case}: {watchdog.step}"))
        loader = torch.utils.data.DataLoader(range(9))
        list(loader)
        assert (watchdog.armed, watchdog.calls) == (None, 0)
        train(make(torch.optim.SGD, momentum=0.9), 5)
        assert watchdog.armed is not None
        show("SGD")
        calls = watchdog.calls
        list(loader)
        assert watchdog.calls == calls + 9
        finder = make(torch.optim.Adam)
        train(finder, 50)
        del finder
        gc.collect()
        generator, critic = make(torch.optim.Adam), make(torch.optim.RMSprop)
        for _ in range(3):
            train(critic, 5)
            train(generator, 1)
        show("two optimizers")
        train(critic, 20, parameter=1)
        show("another parameter")
        train(generator, 30)
        show("the other has stopped")
        generator.step = torch.compile(generator.step, backend="eager")  # It works, and is not observed.
        train(generator, 3)
        show("compiled")
    """
    result = scripts.run(tmp_path, code, "", python=PYTHON)
    expected = ["SGD: None", "two optimizers: 15", "another parameter: 20", "the other has stopped: 33", "compiled: 33"]
    assert result.outcomes == expected, result.stderr[-3000:]
