# TFX has no build for Python 3.14 or later, and those for 3.12 and 3.13 need glibc 2.39.
GLIBC = $(word 2,$(shell getconf GNU_LIBC_VERSION))
PYTHON ?= $(shell printf '2.39\n$(GLIBC)\n' | sort -VC && echo '>=3.11,<3.14' || echo 3.11)
VENV ?= .venv
BIN = $(VENV)/bin
UV = $(VENV)-uv/bin/uv
LOCK = requirements/py$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep="")').txt
READY = $(VENV)/.ready

.PHONY: setup bench demo test test-trixie test-deploy lint types lock

setup: $(READY)

# uv finds or fetches that Python. pip would refuse TFX 1.16 on 3.11, and takes far longer.
$(UV):
	python3 -m venv $(VENV)-uv
	$(VENV)-uv/bin/python -m pip install --quiet uv

$(READY): $(wildcard requirements/*.txt) setup.py | $(UV)
	$(UV) venv --quiet --allow-existing --python '$(PYTHON)' $(VENV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode -r $(LOCK) -e . uv
	touch $@

demo: $(READY)
	$(BIN)/facetrec demo

# Over two hours on 2 cores. PARTS names some of it; docs/performance.md lists them.
bench: $(READY) .venv-peers/.ready .venv-first/.ready
	$(BIN)/python -m benchmarks.speed $(PARTS)

.venv-peers/.ready: benchmarks/speed/peers.txt | $(READY)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --compile-bytecode -r $<
	touch $@

FIRST_RELEASE = b10c3b1
.venv-first/.ready: | $(READY)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	git archive --prefix=source/ $(FIRST_RELEASE) | tar -x -C $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --compile-bytecode -r $(@D)/source/$(LOCK) $(@D)/source
	touch $@

# TESTS names some of them, here and below.
test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m "not deploy" $(TESTS)

# The same tests on the TFX 1.21 stack, in a Debian 13 root. Needs root and debootstrap.
TRIXIE ?= build/trixie
test-trixie:
	deploy/trixie.sh $(TRIXIE) make test VENV=/opt/facetrec TESTS="$(TESTS)"

# Whole runs on real systems, which the tests install, start and stop. Needs root, Debian and micromamba.
test-deploy: $(READY)
	$(BIN)/pytest -m deploy $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter don't follow setup.py's package_dir, so they get a tree of links.
types: $(READY)
	rm -rf build/types/facetrec && mkdir -p build/types/facetrec
	ln -s $(CURDIR)/facetrec/* $(addprefix $(CURDIR)/,pipeline components serving models) build/types/facetrec/
	cd build/types && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p facetrec
	cd build/types && $(abspath $(BIN))/lint-imports $(CURDIR)/pyproject.toml --no-cache

lock: | $(UV)
	for version in 3.11 3.12 3.13; do \
	  $(UV) pip compile --quiet --no-header --no-annotate --upgrade setup.py --extra dev --python-version $$version \
	    --python-platform x86_64-manylinux_2_39 -o requirements/py$$(echo $$version | tr -d .).txt || exit; \
	done
