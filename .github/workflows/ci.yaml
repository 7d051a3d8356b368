name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false, fetch-depth: 0}  # tests/released takes the releases from history
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - name: Install promtool
        run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends prometheus
      - run: make tools
      - run: make lint
      - run: make test
      - run: make demo

  e2e:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      # The test cluster is made for Debian and needs root. Its overlays cannot lie on the container's own.
      - name: make e2e
        run: >-
          docker run --rm --privileged --cgroupns=host --env CI --workdir /steadystep --volume "$PWD:/steadystep"
          --volume "$(command -v micromamba):/usr/local/bin/micromamba:ro" --volume /root --volume /tmp --volume /var/tmp
          python:3.11-bookworm sh -c 'apt-get update -qq
          && apt-get install -y -qq --no-install-recommends buildah busybox-static containerd iproute2 iptables mmdebstrap
          && make e2e'
