PYTHON ?= python3
FLOORS ?= build/floors
BIN := .venv/bin
PYTEST := pytest --numprocesses 2 --dist loadfile

# Checked first, since an environment that was begun with the wrong Python would keep it.
VENV = $(PYTHON) -c 'import sys, importlib.util; \
	sys.exit(0 if sys.version_info >= (3, 11) and importlib.util.find_spec("ensurepip") else \
	"This needs Python 3.11 or later, with venv (on Debian: python3-venv). Name one as in: make PYTHON=python3.12")' \
	&& $(PYTHON) -m venv

.PHONY: demo test lint light docs floors

demo: .venv/.installed
	$(BIN)/lookalike demo -o runs/demo --overwrite

# Compiled first, since many tests start a process, and PYTHONDONTWRITEBYTECODE may be set.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Makes the install that has no PyTorch in a temporary folder, and uses a shared copy in it.
light: .venv/.installed
	$(BIN)/python tests/light_install.py

docs: .venv/.installed-dev
	$(BIN)/mkdocs build

# The tests on the oldest version of each dependency that pyproject.toml admits.
# Those have wheels for Python 3.11 and 3.12 only.
floors:
	@$(VENV) $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet uv
	$(FLOORS)/bin/python -m uv pip compile pyproject.toml --extra export --extra tensorboard \
		--resolution lowest-direct --no-deps --only-binary :all: > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m uv pip install --constraint $(FLOORS)/floors.txt --editable '.[dev]'
	$(FLOORS)/bin/$(PYTEST)

.venv/.installed: pyproject.toml
	@$(VENV) .venv
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
