_rtpart: /usr/bin/rtpart
_rtpart_cached_package: /var/cache/rtpart.deb
_rtpart_package: "{{ [playbook_dir, rtpart_package | expanduser] | path_join }}"
_rtpart_source: "{{ [playbook_dir, rtpart_spec | expanduser] | path_join }}"
_rtpart_spec: "{{ rtpart_folder }}/spec.{{ 'json' if rtpart_spec | lower is search('[.]json$') else 'toml' }}"
# `-e NAME=plc,hmi` passes a string, and argument validation does not convert it to a list.
_rtpart_accepted: >-
  {{ rtpart_accept_guest_change.split(',') | map('trim') | select | list
     if rtpart_accept_guest_change is string else rtpart_accept_guest_change or [] }}
_rtpart_apply: >-
  {{ [_rtpart, 'apply', _rtpart_spec, '--json']
     + ['--accept-guest-change='] | product(_rtpart_accepted) | map('join') | list }}
