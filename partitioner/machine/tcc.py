"""Intel's processors with Time Coordinated Computing, after its TCC User Guide 2.1."""

import re
from typing import Literal

from msgspec import Struct

from partitioner.machine.facts import Processor

Family = Literal["Atom x6000E", "Atom x7000", "Core 11th", "Xeon W-11000E", "Core 12th and later", "Xeon D"]


class TccModel(Struct, frozen=True):
    """A CPU model whose L3 allocation is enumerated neither in CPUID nor in resctrl."""

    name: str
    family: Family
    classes: int
    mask_bits: int

    @property
    def has_gpu(self) -> bool:
        return self.name != "x6200FE" and not self.name.endswith("C")

    @property
    def boost_assessed(self) -> bool:
        """The 13th generation's H series is the only one whose lifetime above base Intel has simulated."""
        return bool(re.fullmatch(r"i[357]-13\d00HR?E", self.name))


_ROWS: tuple[tuple[Family, int, int, str], ...] = (
    ("Atom x6000E", 4, 16, "x6427FE x6425RE x6414RE x6212RE x6416RE x6214RE"),
    ("Atom x6000E", 4, 8, "x6200FE"),
    ("Atom x7000", 16, 12, "x7211E x7425E x7213E x7211RE x7213RE x7433RE x7835RE x7203C x7405C"),
    ("Core 11th", 4, 12, "i7-1185GRE i3-1115GRE"),
    ("Core 11th", 4, 8, "i5-1145GRE"),
    ("Xeon W-11000E", 4, 12, "W-11865MRE W-11865MLE"),
    ("Xeon W-11000E", 4, 8, "W-11555MRE W-11555MLE W-11155MRE W-11155MLE"),
    ("Core 12th and later", 16, 12, "i9-12900E i5-12500E i3-12100E"),
    ("Core 12th and later", 16, 12, "i7-1365UE i7-1365URE i5-1345UE i5-1345URE i5-1335UE i7-1370PE i7-1370PRE"),
    ("Core 12th and later", 16, 12, "i7-13800HE i7-13800HRE i5-13600HE i5-13600HRE"),
    ("Core 12th and later", 16, 12, "i9-13900E i9-13900TE i7-13700E i7-13700TE i5-13500E i5-13500TE"),
    ("Core 12th and later", 16, 12, "i3-13100E i3-13100TE i9-14900 i9-14900T i5-14500 i5-14500T i3-14100 i3-14100T"),
    ("Core 12th and later", 16, 11, "i7-14700 i7-14700T"),
    ("Core 12th and later", 16, 10, "i7-12700E i3-1315UE i3-1315URE i5-13400E i5-14400 i5-14400T"),
    ("Core 12th and later", 16, 8, "i5-1350PE i5-1350PRE i5-1340PE i3-1320PE i3-1320PRE i3-13300HE i3-13300HRE"),
)
TCC_MODELS = {
    name.upper(): TccModel(name, family, classes, bits)
    for family, classes, bits, names in _ROWS
    for name in names.split()
}
_MODELS: dict[Family, tuple[int, ...]] = {
    "Atom x6000E": (0x96,),
    "Atom x7000": (0xBE,),
    "Core 11th": (0x8C, 0x8D),
    "Core 12th and later": (0x97, 0x9A, 0xB7, 0xBA, 0xBF, 0xAA, 0xAC, 0xB5, 0xBD, 0xC5, 0xC6),
}


def find_tcc_model(processor: Processor) -> TccModel | None:
    """Match the complete model name, so that an i7-1370P is not taken for an i7-1370PE."""
    # Some brand strings of the 14th generation have a space where the dash belongs.
    brand = re.sub(r"\b(I[3579]) (?=\d)", r"\1-", (processor.brand or "").upper())
    return next((TCC_MODELS[token] for token in re.findall(r"[\w-]+", brand) if token in TCC_MODELS), None)


def find_family(processor: Processor) -> Family | None:
    """Return the family whose firmware advice applies to `processor`, even if that model has no TCC."""
    if cpu_model := find_tcc_model(processor):
        return cpu_model.family
    if processor.vendor != "GenuineIntel" or processor.family != 6:
        return None
    if re.search(r"\bD-\d{4}", processor.brand or ""):
        return "Xeon D"
    return next((family for family, models in _MODELS.items() if processor.model in models), None)
