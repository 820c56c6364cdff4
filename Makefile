# `make demo` and `make test` set up all that they need under .venvs/.
PYTHON ?= python3
PYTEST_ARGS ?= -q -n 4

.PHONY: demo test test-quick test-long test-trainers test-slurm test-page chromium check-install lint docs pythons pins clean
.PRECIOUS: .venvs/%/.ready

demo: .venvs/estimator/.ready
	.venvs/estimator/bin/python examples/demo.py

test: test-estimator

# For use while working: the parts that start few processes.
QUICK = tests/base tests/released tests/simulator tests/corpus/test_files.py tests/corpus/test_schedule.py \
	tests/validate/test_config.py tests/validate/test_mesh.py tests/model_dir/test_names.py tests/prepare/test_internals.py \
	tests/watch/test_timers.py tests/watch/test_watchdog.py tests/pods/test_culprit.py \
	$(addprefix tests/supervise/test_,judge.py outcomes.py policy.py progress.py target.py) \
	--ignore tests/base/test_examples.py
test-quick: .venvs/estimator/.ready
	.venvs/estimator/bin/python -m pytest --stack estimator $(PYTEST_ARGS) $(QUICK)

# The slow variants that `make test` and CI leave out.
test-long:
	$(MAKE) test-estimator test-current PYTEST_ARGS="$(PYTEST_ARGS) --long"

# Real training programs under the supervisor, one at a time. It is slow, so `make test` and CI leave it out.
TRAINERS = trainers-jax trainers-tensorflow trainers-torch
test-trainers: PYTEST_ARGS = -v
test-trainers: $(TRAINERS:%=.venvs/%/.ready)
	.venvs/trainers-torch/bin/python -m pytest tests/trainers $(PYTEST_ARGS)

# A job on three nodes of a real Slurm, which this installs from Debian's packages if it is missing. Run it as root.
SLURM = slurmctld slurmd slurm-client iproute2
test-slurm: PYTEST_ARGS = -v
test-slurm: .venvs/current/.ready
	which slurmctld slurmd sbatch ip || (apt-get update && apt-get install -y --no-install-recommends $(SLURM))
	.venvs/current/bin/python -m pytest tests/slurm $(PYTEST_ARGS)

# The status page in a real browser, which this installs from Debian's packages if it is missing.
test-page: PYTEST_ARGS = -q
test-page: .venvs/browser/.ready chromium
	.venvs/browser/bin/python -m pytest tests/page $(PYTEST_ARGS)

chromium:
	which chromium || (apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium)

# PyTorch has an environment of its own, since the other libraries behave differently where it is installed.
test-current: .venvs/torch/.ready

# test-estimator, test-legacy, test-current
test-%: .venvs/%/.ready
	.venvs/$*/bin/python -m pytest --stack $* $(PYTEST_ARGS)

# A wheel, a git URL, and each documented combination of extras.
check-install:
	$(PYTHON) tools/check_install.py

lint: .venvs/lint/.ready
	.venvs/lint/bin/ruff check .
	.venvs/lint/bin/ruff format --check .
	.venvs/lint/bin/mypy
	.venvs/lint/bin/lint-imports --no-cache

# The manual and the API reference, as a site in build/site. A warning is an error.
docs: .venvs/docs/.ready
	NO_MKDOCS_2_WARNING=1 .venvs/docs/bin/mkdocs build --strict

# Optional, and needs conda. Environments that are made afterwards use these Pythons.
pythons:
	$(PYTHON) tools/envs.py fetch estimator legacy current

# Rewrite requirements/*.txt from requirements/*.in.
pins:
	$(PYTHON) tools/envs.py pin estimator legacy current torch browser lint docs $(TRAINERS)

clean:
	rm -rf .venvs build dist

.venvs/%/.ready: requirements/%.txt pyproject.toml tools/envs.py
	$(PYTHON) tools/envs.py make $*
	touch $@
