PYTHON ?= python3
# The newest that TensorFlow supports.
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin

.PHONY: demo docs test test-quick wheel

demo: .venv/installed
	$(BIN)/emergent-icl demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup

# For use while editing.
test-quick: .venv/installed
	$(BIN)/pytest -m quick

# The pages link to each other by their paths in the repository, so the site keeps that layout.
# Ruff, on the PATH, wraps the long signatures.
docs: .venv/installed
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md docs launch notebooks build/pages
	PATH="$$PATH:$(abspath $(BIN))" $(BIN)/mkdocs build --strict
	@echo "Open build/site/index.html. Its search needs: $(PYTHON) -m http.server -b 127.0.0.1 -d build/site"

wheel: .venv/installed
	PATH="$$PATH:$(CURDIR)/$(BIN)" tests/wheel/run.sh $(NEWEST_PYTHON)

.venv/installed: setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --editable ".[dev,docs]"
	touch $@
