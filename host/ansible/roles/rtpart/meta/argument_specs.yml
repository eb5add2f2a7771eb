argument_specs:
  main:
    short_description: Install rtpart's Debian package, apply a spec, reboot where needed and allowed, and audit
    options:
      rtpart_package:
        description: The file rtpart_VERSION_amd64.deb, on the controller.
        type: path
        required: true
      rtpart_spec:
        description: The spec, on the controller.
        type: path
        required: true
      rtpart_reboot:
        description: Whether the machine may be rebooted, which stops its VMs, where the plan needs that.
        type: bool
        default: false
      rtpart_reboot_timeout:
        description: Seconds to wait for the machine after a reboot.
        type: int
        default: 900
      rtpart_accept_guest_change:
        description: The VMs whose identity or platform may change, which can void their licences.
        type: list
        elements: str
        default: []
      rtpart_folder:
        description: Where the machine keeps the spec. Relative paths in the spec start there.
        type: path
        default: /etc/rtpart
