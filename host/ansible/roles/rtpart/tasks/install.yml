- name: Check the package
  ansible.builtin.assert:
    that: _rtpart_package is file and _rtpart_package is search('[.]deb$')
    fail_msg: "rtpart_package is {{ _rtpart_package }}, which is not a .deb file; build one with `make deb`"
    quiet: true

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ _rtpart_package }}"
    dest: "{{ _rtpart_cached_package }}"
    mode: "0644"
  register: _rtpart_copied

# Compared by content, because a rebuilt package has the same version.
- name: Compare the package with the installed one
  ansible.builtin.shell:
    cmd: >-
      [ "$(dpkg-query --show --showformat '${db:Status-Status} ${Version}' rtpart)"
      = "installed $(dpkg-deb --field {{ _rtpart_cached_package }} Version)" ] &&
      [ "$(dpkg-query --control-show rtpart md5sums)" = "$(dpkg-deb --info {{ _rtpart_cached_package }} md5sums)" ]
  register: _rtpart_compared
  check_mode: false
  changed_when: ansible_check_mode and _rtpart_compared.rc != 0
  failed_when: false

- name: Record the comparison
  ansible.builtin.set_fact:
    _rtpart_installed: "{{ _rtpart_compared.rc == 0 and not (ansible_check_mode and _rtpart_copied.changed) }}"

- name: Install the package
  ansible.builtin.command:
    argv:
      - apt-get
      - install
      - --yes
      - --reinstall
      - --allow-downgrades
      - --no-remove
      - --option=DPkg::Lock::Timeout=300
      - "{{ _rtpart_cached_package }}"
  environment:
    DEBIAN_FRONTEND: noninteractive
  when: not _rtpart_installed
  changed_when: true

# It precedes /usr/bin in PATH, and an `apply` through it would point the units at the Python environment again.
- name: Remove the command of a pip installation
  ansible.builtin.file:
    path: /usr/local/bin/rtpart
    state: absent
