name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  linux:
    runs-on: ubuntu-latest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # the CUDA build would fill the disk
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: | # .ci/run takes the oldest and the newest
            3.11
            3.14
      - run: .ci/run

  # These two jobs have not yet been run, so a failure of theirs does not fail the workflow.
  others:
    name: ${{ matrix.os }} (not yet run)
    continue-on-error: true
    strategy:
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: python -m pip install -e ".[test]"
      - run: python train.py --steps 4
      - run: python surprise.py --scenes 30 --out toy.jsonl
      - run: python stats.py toy.jsonl
      - run: python probe.py --episodes 40
      - run: python -m pytest -q -m "not slow"
