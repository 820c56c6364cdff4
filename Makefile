# `make demo` and `make test` set up all that they need under .venvs/.
PYTHON ?= python3
PYTEST_ARGS ?= -q -n 3

.PHONY: demo test check-install lint pins clean
.PRECIOUS: .venvs/%/.ready

demo: .venvs/estimator/.ready
	.venvs/estimator/bin/python examples/demo.py

test: test-estimator

# test-estimator, test-legacy, test-current
test-%: .venvs/%/.ready
	.venvs/$*/bin/python -m pytest --stack $* $(PYTEST_ARGS)

# The wheel, a git URL, and the TFDS that pip gives T5.
check-install: .venvs/estimator/.ready
	$(PYTHON) tools/check_install.py

lint: .venvs/lint/.ready
	.venvs/lint/bin/ruff check .
	.venvs/lint/bin/ruff format --check .
	.venvs/lint/bin/mypy
	.venvs/lint/bin/lint-imports --no-cache

# Rewrite requirements/*.txt from requirements/*.in.
pins:
	$(PYTHON) tools/envs.py pin estimator legacy current lint

clean:
	rm -rf .venvs build dist

.venvs/%/.ready: requirements/%.txt pyproject.toml
	$(PYTHON) tools/envs.py make $*
	touch $@
