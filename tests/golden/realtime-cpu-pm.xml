<domain type="kvm">
  <name>vm</name>
  <uuid>5450c2b5-5469-57d4-97e6-a2e758454ba5</uuid>
  <title>rtpart: vm</title>
  <metadata>
    <rtpart:partition xmlns:rtpart="urn:rtpart:1" name="vm" digest="ec43d23fd1155a20"/>
  </metadata>
  <memory unit="KiB">2097152</memory>
  <memoryBacking>
    <hugepages>
      <page size="1048576" unit="KiB"/>
    </hugepages>
    <nosharepages/>
    <locked/>
    <allocation mode="immediate"/>
  </memoryBacking>
  <vcpu placement="static">2</vcpu>
  <cputune>
    <vcpupin vcpu="0" cpuset="4"/>
    <vcpupin vcpu="1" cpuset="5"/>
    <emulatorpin cpuset="0-3,6-9"/>
    <vcpusched vcpus="0" scheduler="fifo" priority="1"/>
    <vcpusched vcpus="1" scheduler="fifo" priority="1"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0"/>
  </numatune>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
    <kernel>/var/lib/rtpart/guest/vmlinuz</kernel>
    <initrd>/var/lib/rtpart/guest/initrd.img</initrd>
    <cmdline>console=ttyS0 quiet pci=lastbus=0 cryptomgr.notests isolcpus=managed_irq,domain,1 nohz_full=1 irqaffinity=0 nowatchdog tsc=nowatchdog skew_tick=1 sysctl.kernel.timer_migration=0 tsc=reliable mce=ignore_ce cpuidle.off=1 rtpart.cpus=1 rtpart.period=1000000 rtpart.deadline=1000000 rtpart.working_set=0 rtpart.wake=sleep</cmdline>
  </os>
  <features>
    <acpi/>
    <apic/>
    <!-- A virtual PMU and the VMware port both cause exits. -->
    <pmu state="off"/>
    <vmport state="off"/>
    <kvm>
      <poll-control state="on"/>
      <hint-dedicated state="on"/>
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
    <controller type="virtio-serial" ports="4"/>
    <channel type="unix">
      <target type="virtio" name="org.rtpart.agent.0"/>
    </channel>
    <memballoon model="none"/>
  </devices>
  <qemu:commandline xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
    <qemu:arg value="-overcommit"/>
    <qemu:arg value="mem-lock=on,cpu-pm=on"/>
  </qemu:commandline>
</domain>
