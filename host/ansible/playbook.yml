# ansible-playbook -i INVENTORY playbook.yml -e rtpart_package=$PWD/rtpart_VERSION_amd64.deb -e rtpart_spec=$PWD/line.toml
- name: Partition the machines
  hosts: all
  become: true
  gather_facts: false
  # One machine at a time, so that an invalid spec stops the play at the first machine.
  serial: 1
  roles:
    - rtpart
