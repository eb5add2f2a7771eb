<domain type="kvm">
  <name>vm</name>
  <uuid>5450c2b5-5469-57d4-97e6-a2e758454ba5</uuid>
  <title>rtpart: vm</title>
  <metadata>
    <rtpart:partition xmlns:rtpart="urn:rtpart:1" name="vm" digest="b72ecfed4697dbff"/>
  </metadata>
  <memory unit="KiB">524288</memory>
  <vcpu placement="static">3</vcpu>
  <cputune>
    <vcpupin vcpu="0" cpuset="0-11"/>
    <vcpupin vcpu="1" cpuset="0-11"/>
    <vcpupin vcpu="2" cpuset="0-11"/>
    <emulatorpin cpuset="0-11"/>
  </cputune>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
    <vmport state="off"/>
  </features>
  <cpu mode="host-passthrough" migratable="off">
    <topology sockets="1" dies="1" cores="3" threads="1"/>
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
    <video>
      <model type="vga"/>
    </video>
    <disk device="disk" type="file">
      <driver name="qemu" cache="none" type="qcow2"/>
      <target dev="vda" bus="virtio"/>
      <source file="/srv/hmi.qcow2"/>
    </disk>
    <memballoon model="none"/>
  </devices>
</domain>
