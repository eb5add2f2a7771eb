# Before the spec is copied, so that a refused spec never replaces a valid one.
- name: Ask what the spec would change
  ansible.builtin.command:
    argv: "{{ _rtpart_apply + ['--check', '--draft', '/dev/stdin'] }}"
    # Without `string`, ansible-core before 2.19 converts a JSON spec to a dict and passes its repr.
    stdin: "{{ lookup('ansible.builtin.file', _rtpart_source, rstrip=false) | string }}"
  register: _rtpart_checked
  check_mode: false
  failed_when: _rtpart_checked.rc not in [0, 4]
  changed_when: ansible_check_mode and _rtpart_checked.rc in [0, 4] and (_rtpart_checked.stdout | from_json).changed

- name: Record the preview
  ansible.builtin.set_fact:
    rtpart_preview: "{{ _rtpart_checked.stdout | from_json }}"

- name: Make the spec's directory
  ansible.builtin.file:
    path: "{{ rtpart_folder }}"
    state: directory
    mode: "0755"

- name: Copy the spec
  ansible.builtin.copy:
    src: "{{ _rtpart_source }}"
    dest: "{{ _rtpart_spec }}"
    mode: "0644"

- name: Apply the spec
  ansible.builtin.command:
    argv: "{{ _rtpart_apply }}"
  register: _rtpart_applied
  when: not ansible_check_mode and (rtpart_preview.changed or rtpart_preview.reboot)
  failed_when: _rtpart_applied.rc not in [0, 4]
  changed_when: _rtpart_applied.rc in [0, 4] and rtpart_preview.changed

- name: Boot into the staged plan
  when: rtpart_preview.reboot if ansible_check_mode else _rtpart_applied.rc | default(0) == 4
  block:
    - name: Stop where no reboot is allowed
      ansible.builtin.fail:
        msg: >-
          Generation {{ rtpart_preview.generation }} is not applied until the machine reboots.
          Reboot it when its VMs may stop, or set rtpart_reboot to true.
      when: not rtpart_reboot | bool

    - name: Reboot
      ansible.builtin.reboot:
        reboot_timeout: "{{ rtpart_reboot_timeout }}"
        # Wait until start-up has ended. The audit reports any failed unit.
        test_command: systemctl is-system-running --wait | grep -qxE 'running|degraded'

    # Exit code 4 fails here: the machine rebooted with its previous kernel arguments.
    - name: Apply the spec after the reboot
      ansible.builtin.command:
        argv: "{{ _rtpart_apply }}"
      register: _rtpart_again
      when: not ansible_check_mode
      changed_when: _rtpart_again.rc == 0 and (_rtpart_again.stdout | from_json).changed

- name: Audit the machine
  when: not (ansible_check_mode and (rtpart_preview.changed or rtpart_preview.reboot))
  block:
    - name: Audit
      ansible.builtin.command:
        argv: ["{{ _rtpart }}", audit, --json]
      register: _rtpart_audited
      check_mode: false
      changed_when: false
      failed_when: _rtpart_audited.rc not in [0, 1]
      # A clock that has just been started needs time to lock.
      until: "'ptp-not-locked' not in _rtpart_audited.stdout | default('')"
      retries: 12
      delay: 5

    - name: Record the audit
      ansible.builtin.set_fact:
        rtpart_audit: "{{ _rtpart_audited.stdout | from_json }}"

    - name: Require a passing audit
      ansible.builtin.assert:
        that: _rtpart_audited.rc == 0
        fail_msg: "{{ rtpart_audit.findings | selectattr('severity', '==', 'error') | list | to_nice_yaml }}"
        quiet: true
