<domain type="kvm">
  <name>vm</name>
  <uuid>5450c2b5-5469-57d4-97e6-a2e758454ba5</uuid>
  <title>rtpart: vm</title>
  <metadata>
    <rtpart:partition xmlns:rtpart="urn:rtpart:1" name="vm" digest="d85fdbab5d33476a"/>
  </metadata>
  <memory unit="KiB">524288</memory>
  <memoryBacking>
    <hugepages>
      <page size="2048" unit="KiB"/>
    </hugepages>
    <allocation mode="immediate"/>
  </memoryBacking>
  <vcpu placement="static">10</vcpu>
  <cputune>
    <vcpupin vcpu="0" cpuset="1"/>
    <vcpupin vcpu="1" cpuset="7"/>
    <vcpupin vcpu="2" cpuset="2"/>
    <vcpupin vcpu="3" cpuset="8"/>
    <vcpupin vcpu="4" cpuset="3"/>
    <vcpupin vcpu="5" cpuset="9"/>
    <vcpupin vcpu="6" cpuset="4"/>
    <vcpupin vcpu="7" cpuset="10"/>
    <vcpupin vcpu="8" cpuset="5"/>
    <vcpupin vcpu="9" cpuset="11"/>
    <emulatorpin cpuset="0,6"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0"/>
  </numatune>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
    <kernel>/var/lib/rtpart/guest/vmlinuz</kernel>
    <initrd>/var/lib/rtpart/guest/initrd.img</initrd>
    <cmdline>console=ttyS0 quiet pci=lastbus=0 cryptomgr.notests</cmdline>
  </os>
  <features>
    <acpi/>
    <apic/>
    <vmport state="off"/>
  </features>
  <cpu mode="host-passthrough" migratable="off">
    <topology sockets="1" dies="1" cores="5" threads="2"/>
  </cpu>
  <clock offset="utc">
    <timer name="hpet" present="no"/>
    <timer name="kvmclock" present="yes"/>
  </clock>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>restart</on_crash>
  <devices>
    <controller type="usb" model="none"/>
    <serial type="pty">
      <log file="/var/log/libvirt/qemu/vm-console.log" append="on"/>
    </serial>
    <controller type="virtio-serial" ports="4"/>
    <channel type="unix">
      <target type="virtio" name="org.rtpart.agent.0"/>
    </channel>
    <memballoon model="none"/>
  </devices>
</domain>
