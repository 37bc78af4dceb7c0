PYTHON ?= python3
BIN := .venv/bin
TOY := runs/toy
WORLD := tworoom
EPISODES := 400
TESTS := 50
LEWM := runs/lewm/$(WORLD)

.PHONY: demo study lewm test lint

demo: .venv/core  # train the toy model, and test it on impossible events beside the two controls
	$(BIN)/python train.py
	$(BIN)/python surprise.py > /dev/null
	$(BIN)/python surprise.py --untrained 0 > /dev/null
	$(BIN)/python surprise.py --copy > /dev/null
	$(BIN)/python -m extras.figures --animate $(TOY)/checkpoint.pt --out $(TOY)
	$(BIN)/python stats.py $(TOY)/toy.jsonl $(TOY)/toy-untrained0.jsonl $(TOY)/toy-copy.jsonl --out $(TOY)

study: .venv/core  # the whole paper at toy scale, two runs at a time; stop it and go on at will
	OMP_NUM_THREADS=1 $(MAKE) -j 2 -f extras/study.mk PYTHON=$(BIN)/python

lewm: .venv/record  # record a world, train a small LeWorldModel on it, probe it and surprise it
	$(BIN)/python -m extras.record $(WORLD) --resolution 64 --episodes $(EPISODES)
	$(BIN)/python -m extras.record $(WORLD) --resolution 64 --episodes $(TESTS) --test
	$(BIN)/python -m extras.lewm train --data $(LEWM).h5 --checkpoint $(LEWM) --size small
	$(BIN)/python -m extras.lewm latents --data $(LEWM).h5 --checkpoint $(LEWM)
	$(BIN)/python -m extras.lewm surprise --data $(LEWM)-test.h5 --checkpoint $(LEWM) --out $(LEWM)/test.jsonl
	$(BIN)/python probe.py --latents $(LEWM)/$(WORLD)-latents.npz --out $(LEWM)
	$(BIN)/python stats.py $(LEWM)/test.jsonl --out $(LEWM)

test: .venv/test
	$(BIN)/python -m pytest -q

lint: .venv/test .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/test .venv/lint .venv/record: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
