# Copy this to .gitlab-ci.yml, and the other files of this folder to the top of your repository.
lab:
  image: python:3.15-trixie
  timeout: 45m
  parallel:
    matrix:
      - FLAVOUR: [debian-13, debian-12]
  variables:
    # Put your copy of rtpart here: a path, a wheel, or git+URL@REVISION.
    RTPART_SOURCE: ./vendor/rtpart
    GIT_SUBMODULE_STRATEGY: normal
    # GitLab caches only what lies in the project's folder.
    XDG_CACHE_HOME: $CI_PROJECT_DIR/.cache
  # GitLab needs its key before the job starts. The cache's entries are named by their content, so a fixed one is safe.
  cache:
    key: rtpart-lab-$FLAVOUR
    paths: [.cache/rtpart/images]
    when: always
  before_script:
    - apt-get update
    - apt-get install -y ca-certificates gcc git libc6-dev make pkg-config mmdebstrap debian-archive-keyring
    - python3 -m venv /opt/venv
    - . /opt/venv/bin/activate
    - pip install "$RTPART_SOURCE" pytest
  script:
    - make
    - rtpart lab doctor
    - rtpart lab run smoke.toml --flavour "$FLAVOUR" --out lab-results/scenarios
    - pytest test_press.py --rtpart-flavour "$FLAVOUR" --junitxml lab-results/pytest.xml
  artifacts:
    when: always
    paths: [lab-results]
    reports:
      junit: [lab-results/scenarios/junit.xml, lab-results/pytest.xml]
