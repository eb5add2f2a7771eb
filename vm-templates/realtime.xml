<domain type="kvm">
  <name>realtime</name>
  <memory unit="MiB">1024</memory>
  <vcpu placement="static">2</vcpu>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
    <!-- A virtual PMU and the VMware port both cause exits. -->
    <pmu state="off"/>
    <vmport state="off"/>
    <kvm>
      <poll-control state="on"/>
    </kvm>
  </features>
  <cpu mode="host-passthrough" migratable="off">
    <cache mode="passthrough"/>
    <feature policy="require" name="tsc-deadline"/>
  </cpu>
  <clock offset="utc">
    <timer name="hpet" present="no"/>
    <!-- Replaying lost PIT ticks would switch off interrupt virtualisation on AMD. -->
    <timer name="pit" tickpolicy="discard"/>
    <timer name="kvmclock" present="yes"/>
  </clock>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>restart</on_crash>
  <pm>
    <suspend-to-mem enabled="no"/>
    <suspend-to-disk enabled="no"/>
  </pm>
  <devices>
    <controller type="usb" model="none"/>
    <serial type="pty"/>
    <memballoon model="none"/>
  </devices>
</domain>
