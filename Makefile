# onnxruntime has no build for Python 3.15, so the version in .python-version is preferred where it is installed.
PREFERRED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3)
PRINT_VERSION := -c 'import sys; print(*sys.version_info[:2], sep=".")'
PYTHON_VERSION := $(shell $(PYTHON) $(PRINT_VERSION))
CORES ?= 8
INSTALLED := .venv/.installed-$(PYTHON_VERSION)

.PHONY: default install lint test test-installs faults slurm gpu

default: $(INSTALLED)
	@.venv/bin/bertc run results/sighan15.json results/bundles/backbone results/bundles/corrector --cores $(CORES)

install: $(INSTALLED)

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy bertc benchmarks scripts
	.venv/bin/mypy workflow_scripts
	.venv/bin/snakefmt --check Snakefile rules
	.venv/bin/snakemake --lint
	.venv/bin/snakemake --lint --configfile presets/adapt.yaml --config "further={tokens: 1000}"

# The workers share the cores, so their threads must not spin while they wait. Hundreds of jobs import bertc,
# and each would compile it anew where bytecode is switched off.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= .venv/bin/pytest --numprocesses auto --maxprocesses 8 \
		--dist loadfile --no-loadscope-reorder

# Needs Python 3.14 and 3.15.
test-installs: $(INSTALLED)
	scripts/check_installs.sh

# Kills the real workflow at 20 moments. `make test` has three of them.
faults: $(INSTALLED)
	.venv/bin/python scripts/faults.py

# Every measurement that needs a GPU. benchmarks/README.md explains PARTS and DATA.
gpu: $(INSTALLED)
	.venv/bin/python benchmarks/gpu.py $(PARTS) $(if $(DATA),--data "$(DATA)")

# Needs root and Debian's Slurm: see docs/workflow.md.
slurm: $(INSTALLED)
	PATH="$(CURDIR)/.venv/bin:$$PATH" scripts/slurm_smoke.sh

# An environment of another Python version is replaced.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 14) and sys.exit("bertc needs Python 3.14 or later. Run make PYTHON=PATH.")'
	test -x .venv/bin/pip && test "$$(.venv/bin/python $(PRINT_VERSION))" = $(PYTHON_VERSION) || $(PYTHON) -m venv --clear .venv
	.venv/bin/pip install --constraint constraints.txt --editable ".[7z,dev,documents,onnx,serve,slurm]"
	touch $@

# Needs Graphviz.
docs/graph.svg: Snakefile $(wildcard rules/*.smk) | $(INSTALLED)
	.venv/bin/snakemake --rulegraph | dot -Tsvg -Grankdir=LR -Gbgcolor=white -Gpad=0.2 > $@
