"""Build the lab's images in the order in which the tests need them. A test that starts earlier waits for its image."""

from partitioner.lab.image import debian_disk, rtpart_disk
from partitioner.lab.image import root as image_root


def discard_progress(_: str) -> None:
    pass


for software in (image_root.DEFAULT_SOFTWARE, image_root.Software("debian-12")):
    image = image_root.obtain_image(discard_progress, software)
    rtpart_disk.obtain_runtime_disk(image, discard_progress)
    debian_disk.obtain_debian_disk(image, discard_progress)
