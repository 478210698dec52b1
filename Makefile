# Ape needs Python 3.11 or 3.12. The installed package also runs on later ones.
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
PUBLISHED := .cache/published/safe .cache/published/eas
SERVICES := $(addprefix tests/package/,custodian meter unattended)
SNAPSHOTS := gas market_gas
SOLIDITY := contracts/*.sol $(wildcard contracts/*/*.sol)

.PHONY: setup demo test test-access test-contracts test-services test-package lint format artifacts faults bench bench-gas snapshot test-install lock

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

# Compiled first, since the contracts' tests and the deployer's would both start to.
test: setup $(PUBLISHED)
	$(BIN)/ape compile
	$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-services test-package test-access test-contracts test-install

test-contracts: setup
	$(BIN)/forge test
	$(BIN)/ape test tests/contracts

test-services: setup
	$(BIN)/pytest -p no:ape_test $(SERVICES)

test-install: setup
	$(BIN)/pytest -p no:ape_test tests/install

test-access: setup
	$(BIN)/pytest -p no:ape_test tests/package/access

test-package: setup $(PUBLISHED)
	$(BIN)/pytest -p no:ape_test tests/package $(SERVICES:%=--ignore %) --ignore tests/package/access

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/forge fmt --check
	node_modules/.bin/solhint --disc --noPoster --max-warnings 0 $(SOLIDITY)
	$(BIN)/ape run artifacts --check

format: setup
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(BIN)/forge fmt

artifacts: setup
	$(BIN)/ape run artifacts

faults: setup
	SLEDGER_KILLS=200 $(BIN)/pytest -p no:ape_test -s tests/package/unattended/test_faults.py

.PHONY: invariants prove slither

# Fails on anything short of a proof. PROVE takes properties, such as R1, or --mutants.
prove: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/uv tool run --quiet --isolated --python $(BIN)/python \
		--from halmos==0.3.3 python tests/proofs/prove.py $(PROVE)

invariants: setup
	FOUNDRY_PROFILE=long $(BIN)/forge test -vv --threads 1 --match-contract MarketInvariants

# Fails unless docs/slither.md answers exactly the findings that there are.
slither: setup
	mkdir -p .cache
	PATH="$(CURDIR)/$(BIN):$$PATH" FOUNDRY_PROFILE=slither $(BIN)/uv tool run --quiet --isolated --python $(BIN)/python \
		--from slither-analyzer==0.11.6 slither . --checklist --fail-none > .cache/slither.md
	sed -n 's/^ - \[\(.*\)\](.*) (\([0-9]*\) results) (\(.*\))$$/| `\1` | \3 | \2 |/p' .cache/slither.md | sort > .cache/slither.found
	grep -oE '^\| `[a-z-]+` \| [A-Za-z]+ \| [0-9]+ \|' docs/slither.md | sort | diff - .cache/slither.found

# Fails on a missed target, and on any figure that is not as committed.
bench-gas: $(SNAPSHOTS:%=.cache/%.snapshot)
	for name in $(SNAPSHOTS); do diff benchmarks/$$name.snapshot .cache/$$name.snapshot || exit 1; done

snapshot: $(SNAPSHOTS:%=.cache/%.snapshot)
	cp $^ benchmarks/

.cache/%.snapshot: setup $(PUBLISHED)
	$(BIN)/python benchmarks/$*.py >$@ || { cat $@; exit 1; }

bench: bench-gas
	status=0; for name in start meter audit custodian allocations; do PYTHONPATH=. $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --all-extras --group dev -o requirements-dev.txt
	npm install --package-lock-only --ignore-scripts --omit-lockfile-registry-resolved
