<?xml version='1.0' encoding='UTF-8'?>
<testsuites name="rtpart lab" tests="20" failures="1" errors="1" skipped="4" time="72.74">
  <testsuite name="own-image" timestamp="2027-01-02T13:59:58" tests="14" failures="1" errors="0" skipped="1" time="70.19">
    <properties>
      <property name="rtpart" value="0.1.0"/>
      <property name="flavour" value="debian-13"/>
      <property name="image" value="host-dbb848c468dce325"/>
      <property name="kernel" value="6.12.123+deb13-rt-amd64"/>
      <property name="libvirt" value="11.3.0-3+deb13u3"/>
      <property name="qemu" value="1:10.0.13+ds-0+deb13u1"/>
      <property name="linuxptp" value="4.2-1"/>
      <property name="accelerator" value="emulation"/>
      <property name="repeat" value="cd /builds/press &amp;&amp; rtpart lab run own-image.toml"/>
    </properties>
    <testcase classname="own-image" name="00 boot" time="0.80"/>
    <testcase classname="own-image" name="01 cat /opt/tests/a.txt" time="0.03"/>
    <testcase classname="own-image" name="02 apply" time="4.72"/>
    <testcase classname="own-image" name="03 up" time="14.61"/>
    <testcase classname="own-image" name="04 measure --duration 3s" time="6.41"/>
    <testcase classname="own-image" name="05 virsh dumpxml hmi | grep guest_agent" time="0.16"/>
    <testcase classname="own-image" name="06 fault cpu-offline" time="0.13"/>
    <testcase classname="own-image" name="07 audit" time="1.44"/>
    <testcase classname="own-image" name="08 cut-power" time="34.18"/>
    <testcase classname="own-image" name="09 up" time="2.73"/>
    <testcase classname="own-image" name="10 uname -v in plc" time="0.93"/>
    <testcase classname="own-image" name="11 audit" time="1.40"/>
    <testcase classname="own-image" name="12 true in hmi" time="2.65">
      <failure message="own-image, step 12 of 13 (true in hmi): no QEMU guest agent in hmi answered on org.qemu.guest_agent.0 within 2 s" type="guest-agent-missing">own-image, step 12 of 13 (true in hmi): no QEMU guest agent in hmi answered on org.qemu.guest_agent.0 within 2 s
fix: install qemu-guest-agent in the guest's image, and see that it has booted</failure>
    </testcase>
    <testcase classname="own-image" name="13 down" time="0.00">
      <skipped message="not reached"/>
    </testcase>
  </testsuite>
  <testsuite name="own-image.timing" timestamp="2027-01-02T13:59:58" tests="2" failures="0" errors="0" skipped="2" time="0.00">
    <properties>
      <property name="rtpart" value="0.1.0"/>
      <property name="flavour" value="debian-13"/>
      <property name="image" value="host-dbb848c468dce325"/>
      <property name="kernel" value="6.12.123+deb13-rt-amd64"/>
      <property name="libvirt" value="11.3.0-3+deb13u3"/>
      <property name="qemu" value="1:10.0.13+ds-0+deb13u1"/>
      <property name="linuxptp" value="4.2-1"/>
      <property name="accelerator" value="emulation"/>
      <property name="repeat" value="cd /builds/press &amp;&amp; rtpart lab run own-image.toml"/>
    </properties>
    <testcase classname="own-image.timing" name="04 missed deadlines" time="0.00">
      <skipped message="not judged under emulation: wanted at most 0, found 0"/>
    </testcase>
    <testcase classname="own-image.timing" name="04 p99 wake-up" time="0.00">
      <skipped message="not judged under emulation: wanted at most 20 us, found 1.71 ms"/>
    </testcase>
  </testsuite>
  <testsuite name="too-big" timestamp="2027-01-02T13:59:58" tests="2" failures="0" errors="1" skipped="1" time="0.01">
    <properties>
      <property name="rtpart" value="0.1.0"/>
      <property name="flavour" value="debian-13"/>
      <property name="image" value="host-dbb848c468dce325"/>
      <property name="repeat" value="cd /builds/press &amp;&amp; rtpart lab run too-big.toml"/>
    </properties>
    <testcase classname="too-big" name="00 boot" time="0.01">
      <error message="too-big: the spec needs 64.25 GiB (guests) + 513 MiB (QEMU) + 512 MiB (host), and the machine has 1.92 GiB; too-big: NUMA node 0 is 62.7 GiB short for plc and QEMU's overhead" type="host-memory-starved">too-big: the spec needs 64.25 GiB (guests) + 513 MiB (QEMU) + 512 MiB (host), and the machine has 1.92 GiB
fix: lower the VMs' `memory` by 63.33 GiB in all
too-big: NUMA node 0 is 62.7 GiB short for plc and QEMU's overhead
fix: lower `memory`, or name cores of another node with `cpus`</error>
    </testcase>
    <testcase classname="too-big" name="01 apply" time="0.00">
      <skipped message="not reached"/>
    </testcase>
  </testsuite>
  <testsuite name="plans" timestamp="2027-01-02T13:59:58" tests="2" failures="0" errors="0" skipped="0" time="2.54">
    <properties>
      <property name="rtpart" value="0.1.0"/>
      <property name="flavour" value="debian-13"/>
      <property name="image" value="host-dbb848c468dce325"/>
      <property name="kernel" value="6.12.123+deb13-rt-amd64"/>
      <property name="libvirt" value="11.3.0-3+deb13u3"/>
      <property name="qemu" value="1:10.0.13+ds-0+deb13u1"/>
      <property name="linuxptp" value="4.2-1"/>
      <property name="accelerator" value="emulation"/>
      <property name="repeat" value="cd /builds/press &amp;&amp; rtpart lab run plans.toml"/>
    </properties>
    <testcase classname="plans" name="00 boot" time="0.82"/>
    <testcase classname="plans" name="01 plan" time="1.72"/>
  </testsuite>
</testsuites>
