# Ape needs Python 3.11 or 3.12. The installed package also runs on later ones.
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
PUBLISHED := .cache/published/safe .cache/published/eas
SNAPSHOTS := gas market_gas
SOLIDITY := contracts/*.sol $(wildcard contracts/*/*.sol)
# Two more workers than there are cores, since some tests mostly wait.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 2)
NPM := npm --silent --workspace offchain/typescript
TYPESCRIPT := node offchain/typescript/build.mjs
PYTEST = $(BIN)/pytest --numprocesses $(WORKERS)
# Without these files, each process would compile pytest's plugins and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all test-python test-invariants test-typescript test-guests test-install compiled lint format
.PHONY: artifacts docs faults invariants prove slither bench bench-gas snapshot lock

setup: .venv/ready

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: run make PYTHON=/path/to/python3.12"; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv==0.13.15

.venv/ready: $(BIN)/uv pyproject.toml requirements-dev.txt package-lock.json tools/link_toolchain.py
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements-dev.txt -e .
	$(BIN)/python -m compileall -q offchain
	npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
	$(BIN)/python tools/link_toolchain.py
	$(TYPESCRIPT) abis
	@touch $@

# Others' compiled contracts, for a test and a baseline. Unpacked alone, since they depend on all of Hardhat and ethers.
.cache/published/safe: PACKAGE := @safe-global/safe-contracts@1.4.1
.cache/published/eas: PACKAGE := @ethereum-attestation-service/eas-contracts@1.9.0
$(PUBLISHED):
	rm -rf $@.part && mkdir -p $@.part
	cd $@.part && tar --strip-components=1 -xzf "$$(npm pack --silent $(PACKAGE))"
	mv $@.part $@

demo: setup
	@$(BIN)/sledger demo

# Forge's tests run beside the rest, at a low priority, and so use the time in which a core would be idle.
test: setup
	$(MAKE) --no-print-directory --jobs 3 test-python test-invariants test-typescript

# The contracts are compiled before the queue starts, or else each of its workers would begin to.
test-python: compiled $(PUBLISHED)
	$(PYTEST) -m "not guests and not installs"

test-all: test prove
	$(PYTEST) -m "guests or installs"

# With that as its source, Forge compiles only what the tests import.
test-invariants: setup
	FOUNDRY_SRC=tests/invariants nice -n 19 $(BIN)/forge test

test-typescript: setup
	$(NPM) test

test-guests: setup
	$(PYTEST) -m guests tests/package/access

test-install: setup
	$(PYTEST) tests/install

# Most tests run the contracts and the check page that the package ships, so this fails unless those match the source.
compiled: setup
	$(BIN)/ape run artifacts --check
	$(TYPESCRIPT) check

lint: compiled
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/reference.py --check
	$(NPM) run lint
	$(BIN)/forge fmt --check
	node_modules/.bin/solhint --disc --noPoster --max-warnings 0 $(SOLIDITY)

format: setup
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(NPM) exec -- biome check --write
	$(BIN)/forge fmt

artifacts: setup
	$(BIN)/ape run artifacts
	$(TYPESCRIPT) page

docs: setup
	$(BIN)/python tools/reference.py

faults: setup
	SLEDGER_KILLS=200 $(BIN)/pytest -s tests/package/unattended/test_faults.py

# Fails on anything short of a proof. PROVE takes properties, such as R1, or --mutants.
prove: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/uv tool run --quiet --isolated --python $(BIN)/python \
		--from halmos==0.3.3 python tests/proofs/prove.py $(PROVE)

# INVARIANTS=Billing or INVARIANTS=Market runs only that one.
invariants: INVARIANTS ?= Billing|Market
invariants: compiled
	FOUNDRY_SRC=tests/invariants FOUNDRY_PROFILE=long $(BIN)/forge test -vv --threads 1 --match-contract '$(INVARIANTS)'

# Fails unless docs/assurance/slither.md answers exactly the findings that there are.
slither: setup
	mkdir -p .cache
	PATH="$(CURDIR)/$(BIN):$$PATH" FOUNDRY_PROFILE=slither $(BIN)/uv tool run --quiet --isolated --python $(BIN)/python \
		--from slither-analyzer==0.11.6 slither . --checklist --fail-none > .cache/slither.md
	sed -n 's/^ - \[\(.*\)\](.*) (\([0-9]*\) results) (\(.*\))$$/| `\1` | \3 | \2 |/p' .cache/slither.md | sort > .cache/slither.found
	grep -oE '^\| `[a-z0-9-]+` \| [A-Za-z]+ \| [0-9]+ \|' docs/assurance/slither.md | sort | diff - .cache/slither.found

# Fails on a missed target, and on any figure that is not as committed.
bench-gas: $(SNAPSHOTS:%=.cache/%.snapshot)
	for name in $(SNAPSHOTS); do diff benchmarks/$$name.snapshot .cache/$$name.snapshot || exit 1; done

snapshot: $(SNAPSHOTS:%=.cache/%.snapshot)
	cp $^ benchmarks/

# The benchmarks' transactions stay out of your own settings folder.
bench .cache/gas.snapshot .cache/market_gas.snapshot: export XDG_CONFIG_HOME := $(CURDIR)/.cache/settings

.cache/%.snapshot: setup $(PUBLISHED)
	$(BIN)/python benchmarks/$*.py >$@ || { cat $@; exit 1; }

bench: bench-gas
	status=0; for name in start calls meter audit custodian keeper allocations invoices own_month copying; do PYTHONPATH=. $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --all-extras --group dev -o requirements-dev.txt
	npm install --package-lock-only --ignore-scripts --omit-lockfile-registry-resolved
