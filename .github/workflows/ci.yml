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
  debian:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # Debian 12 fixes the versions of clang-format and clang-tidy. The options let the tests mount FUSE file systems.
    container:
      image: debian:12
      options: --init --device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined
    steps:
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
