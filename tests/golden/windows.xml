<domain type="kvm">
  <name>vm</name>
  <uuid>5450c2b5-5469-57d4-97e6-a2e758454ba5</uuid>
  <title>rtpart: vm</title>
  <metadata>
    <rtpart:partition xmlns:rtpart="urn:rtpart:1" name="vm" digest="35dac276ffc743bc"/>
  </metadata>
  <memory unit="KiB">4194304</memory>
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
  <os firmware="efi">
    <type arch="x86_64" machine="q35">hvm</type>
    <firmware>
      <feature enabled="yes" name="enrolled-keys"/>
      <feature enabled="yes" name="secure-boot"/>
    </firmware>
    <boot dev="hd"/>
    <boot dev="cdrom"/>
  </os>
  <features>
    <acpi/>
    <apic/>
    <!-- Named one by one, so that a new kernel or QEMU shows Windows nothing new. -->
    <hyperv mode="custom">
      <relaxed state="on"/>
      <vapic state="on"/>
      <spinlocks state="on" retries="8191"/>
      <vpindex state="on"/>
      <runtime state="on"/>
      <synic state="on"/>
      <stimer state="on">
        <direct state="on"/>
      </stimer>
      <frequencies state="on"/>
      <tlbflush state="on"/>
      <ipi state="on"/>
    </hyperv>
    <vmport state="off"/>
    <smm state="on"/>
  </features>
  <cpu mode="host-passthrough" migratable="off">
    <topology sockets="1" dies="1" cores="5" threads="2"/>
  </cpu>
  <clock offset="localtime">
    <timer name="rtc" tickpolicy="catchup"/>
    <timer name="pit" tickpolicy="delay"/>
    <timer name="hpet" present="no"/>
    <timer name="hypervclock" present="yes"/>
  </clock>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>restart</on_crash>
  <pm>
    <suspend-to-mem enabled="no"/>
    <suspend-to-disk enabled="no"/>
  </pm>
  <devices>
    <controller type="usb" model="qemu-xhci" ports="15"/>
    <serial type="pty">
      <log file="/var/log/libvirt/qemu/vm-console.log" append="on"/>
    </serial>
    <!-- BitLocker's keys live here, so the state outlasts the domain's definition. -->
    <tpm model="tpm-crb">
      <backend type="emulator" version="2.0" persistent_state="yes"/>
    </tpm>
    <graphics type="vnc">
      <listen type="socket"/>
    </graphics>
    <input type="tablet" bus="usb"/>
    <video>
      <model type="vga"/>
    </video>
    <hostdev mode="subsystem" type="usb" managed="yes">
      <source startupPolicy="optional">
        <vendor id="0x0eef"/>
        <product id="0x0001"/>
      </source>
    </hostdev>
    <disk device="disk" type="file">
      <driver name="qemu" cache="none" type="qcow2"/>
      <target dev="sda" bus="sata"/>
      <source file="/srv/hmi.qcow2"/>
    </disk>
    <disk device="cdrom" type="file">
      <driver type="raw"/>
      <source file="/srv/win11.iso"/>
      <target dev="sdb" bus="sata"/>
      <readonly/>
    </disk>
    <memballoon model="none"/>
  </devices>
</domain>
