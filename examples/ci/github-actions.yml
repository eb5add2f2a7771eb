# Copy this to .github/workflows/, and the other files of this folder to the top of your repository.
name: lab
on: [push, pull_request]

permissions:
  contents: read

env:
  # Put your copy of rtpart here: a path, a wheel, or git+URL@REVISION.
  RTPART_SOURCE: ./vendor/rtpart

jobs:
  lab:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        flavour: [debian-13, debian-12]
    env:
      FLAVOUR: ${{ matrix.flavour }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true

      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"

      - name: Install rtpart
        env:
          # The agent is C23, which this runner's default GCC 13 does not accept.
          CC: gcc-14
        run: |
          sudo apt-get update
          sudo apt-get install -y gcc gcc-14 libc6-dev make pkg-config mmdebstrap debian-archive-keyring uidmap
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$RTPART_SOURCE" pytest
          echo "$RUNNER_TEMP/venv/bin" >>"$GITHUB_PATH"
          if [ -e /dev/kvm ]; then sudo chmod 666 /dev/kvm; fi

      - name: Build, and check the scenario
        id: lab
        run: |
          make
          rtpart lab doctor
          key=$(rtpart lab key smoke.toml --flavour "$FLAVOUR")
          echo "key=$key" >>"$GITHUB_OUTPUT"

      - uses: actions/cache@v5
        with:
          path: ~/.cache/rtpart/images
          key: ${{ steps.lab.outputs.key }}

      - name: Run the scenario
        run: rtpart lab run smoke.toml --flavour "$FLAVOUR" --out lab-results/scenarios

      - name: Run the tests
        if: ${{ !cancelled() && steps.lab.outcome == 'success' }}
        run: pytest test_press.py --rtpart-flavour "$FLAVOUR" --junitxml lab-results/pytest.xml

      - name: Keep the JUnit files and the evidence
        if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: lab-results-${{ matrix.flavour }}
          path: lab-results
