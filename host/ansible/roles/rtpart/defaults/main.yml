rtpart_reboot: false
rtpart_reboot_timeout: 900
rtpart_accept_guest_change: []
rtpart_folder: /etc/rtpart
