<domain type="kvm">
  <name>linux-hmi</name>
  <memory unit="MiB">2048</memory>
  <vcpu placement="static">2</vcpu>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
    <vmport state="off"/>
  </features>
  <cpu mode="host-passthrough" migratable="off"/>
  <clock offset="utc">
    <timer name="hpet" present="no"/>
    <timer name="kvmclock" present="yes"/>
  </clock>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>restart</on_crash>
  <devices>
    <controller type="usb" model="none"/>
    <serial type="pty"/>
    <memballoon model="none"/>
  </devices>
</domain>
