<domain type="kvm">
  <name>vm</name>
  <uuid>5450c2b5-5469-57d4-97e6-a2e758454ba5</uuid>
  <title>rtpart: vm</title>
  <metadata>
    <rtpart:partition xmlns:rtpart="urn:rtpart:1" name="vm" digest="474849eb6ef017b9"/>
  </metadata>
  <memory unit="KiB">524288</memory>
  <memoryBacking>
    <hugepages>
      <page size="2048" unit="KiB"/>
    </hugepages>
    <nosharepages/>
    <locked/>
    <allocation mode="immediate"/>
  </memoryBacking>
  <vcpu placement="static">2</vcpu>
  <cputune>
    <vcpupin vcpu="0" cpuset="0-4,6-10"/>
    <vcpupin vcpu="1" cpuset="5"/>
    <emulatorpin cpuset="0-4,6-10"/>
    <vcpusched vcpus="1" scheduler="fifo" priority="1"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0"/>
  </numatune>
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
    <feature policy="require" name="invtsc"/>
    <topology sockets="1" dies="1" cores="2" threads="1"/>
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
    <serial type="pty">
      <log file="/var/log/libvirt/qemu/vm-console.log" append="on"/>
    </serial>
    <video>
      <model type="vga"/>
    </video>
    <disk device="disk" type="block">
      <driver name="qemu" cache="none" type="raw"/>
      <target dev="vda" bus="virtio"/>
      <source dev="/dev/sdb"/>
    </disk>
    <memballoon model="none"/>
  </devices>
</domain>
