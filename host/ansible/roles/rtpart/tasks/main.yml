- name: Install rtpart
  ansible.builtin.import_tasks: install.yml

- name: Partition the machine
  ansible.builtin.import_tasks: partition.yml
  # In check mode, rtpart cannot run before it is installed. Its installation counts as the change.
  when: _rtpart_installed or not ansible_check_mode
