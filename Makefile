# Each target makes the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3
export ORT_DISABLE_TELEMETRY = 1

BUILD_INPUTS = setup.cfg setup.py pyproject.toml constraints.txt \
	$(wildcard runtime/native/c/*.[ch] runtime/native/c/kernels/*.h)
PYTEST = .venv/bin/python -m pytest -n auto -p tests.support.coverage_plugin

.PHONY: demo test test-compilers test-pages test-windows lint coverage-table converter-index \
	primitives interface benchmark

demo: .venv-demo/installed
	@.venv-demo/bin/python examples/digits/demo.py

test: lint
	$(PYTEST) --coverage-table=check

test-compilers: .venv/installed .venv-arm/installed
	PATH="$(CURDIR)/.venv-arm/bin:$$PATH" $(PYTEST) -m compilers

test-pages: .venv-pages/installed
	.venv-pages/bin/python -m pytest -m browser tests/quantir/pages

test-windows: .venv/installed
	@for tool in wine x86_64-w64-mingw32-gcc micromamba; do command -v $$tool > /dev/null \
		|| { echo "$$tool is missing: see CONTRIBUTING.md"; exit 1; }; done
	.venv/bin/python -m pytest -m windows tests/test_windows.py

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

coverage-table: .venv/installed
	$(PYTEST) -m covers --coverage-table=write $(ROW:%=--coverage-row=%)

primitives: .venv/installed
	.venv/bin/python -m tests.support.primitive_reference

converter-index: .venv/installed
	.venv/bin/python -m tests.support.converter_index

interface: .venv/installed
	.venv/bin/python -m tests.test_public_interface

benchmark: .venv/installed .venv-models/installed
	.venv-models/bin/python -m benchmarks.make_models
	.venv/bin/python -m benchmarks.speed

.venv/installed: PACKAGES = -c constraints.txt -e '.[dev]'
.venv/installed: export QUANTIR_BUILD_FOR = tests
.venv-demo/installed: PACKAGES = -c constraints.txt --no-compile -e .
.venv-demo/installed: export QUANTIR_BUILD_FOR = this-processor
.venv-pages/installed: PACKAGES = -c constraints.txt -e '.[compare]' hypothesis playwright pytest
.venv-models/installed: PACKAGES = -r benchmarks/requirements.txt

.venv/installed .venv-demo/installed .venv-pages/installed .venv-models/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PACKAGES)
	touch $@

# Arm's two packages pin versions that conflict with ours, and with each other's.
.venv-arm/installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet ethos-u-vela==5.2.0
	$(@D)/bin/python -m pip install --quiet --no-deps tosa-tools==2026.11.0
	touch $@
