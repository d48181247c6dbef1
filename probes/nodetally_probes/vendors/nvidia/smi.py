"""Finding the output of `nvidia-smi -q`, as text or as XML, and reading either into one tree."""

import re
from itertools import takewhile
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from nodetally_probes.api.pci import parse_address

_ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-7]"
_START = re.compile(r"=NVSMI LOG=|<nvidia_smi_log>")
_XML_END = "</nvidia_smi_log>"
_LOST = re.compile(
    rf"Unable to determine the device handle for GPU ?(?:[0-9]+: )?({_ADDRESS}): ([A-Za-z ]+)"
)
_ABOVE_A_RUN = re.compile(r"\s*(=*|<[?!].*|Unable to determine .*)")
_NO_DRIVER = re.compile(r"(?:NVIDIA-SMI has failed|Failed to initialize NVML).*")
_FAILED = re.compile(rf"{_NO_DRIVER.pattern}|No devices were found")
_TABLE = re.compile(r"\| NVIDIA-SMI [0-9]")
_WHOLE = "save all that `nvidia-smi -q` prints, with no other option"


class Query(NamedTuple):
    """One run of `nvidia-smi -q`."""

    # In text, an element's tag is its label in lower case, with `_` between the words.
    log: Element
    # By PCI address: a GPU's element, or the error with which nvidia-smi could not reach it.
    gpus: dict[str, Element | str]
    # How many earlier runs the text holds.
    earlier: int


def find(text: str) -> Query | None:
    """The last run in a text that may hold much else. Raises ValueError, which names the cause."""
    starts = list(_START.finditer(text))
    runs = [
        text[a.start() : b and b.start()] for a, b in zip(starts, [*starts[1:], None], strict=False)
    ]
    # `--unit` and `--display` print under the same heading, and name no product.
    full = [run for run in runs if re.search(r"<product_name>|Product Name +:", run)]
    if not full:
        _refuse_look_alikes(text, bool(runs), _lost_in(text))
        return None
    before, after = text[: (place := text.rindex(full[-1]))], text[place:]
    if failure := _NO_DRIVER.search(after):
        raise ValueError(f"a later nvidia-smi in it has failed: {failure[0][:200]}")
    # A run tells of the GPUs that it cannot reach just above its heading.
    above = takewhile(_ABOVE_A_RUN.fullmatch, reversed(before.splitlines()))
    lost = _lost_in("\n".join([*above, after]))
    log = _from_xml(full[-1]) if full[-1].startswith("<") else _from_text(full[-1])
    gpus = {parse_address(gpu.get("id", "")) or "": gpu for gpu in log.findall("gpu")}
    _require_whole(log, gpus, len(lost.keys() - gpus.keys()))
    everything: dict[str, Element | str] = {**gpus, **lost}
    return Query(log, dict(sorted(everything.items())), len(full) - 1)


def _lost_in(text: str) -> dict[str, str]:
    return {parse_address(at) or at: words.strip() for at, words in _LOST.findall(text)}


def _refuse_look_alikes(text: str, has_heading: bool, lost: dict[str, str]) -> None:
    if failure := _FAILED.search(text):
        raise ValueError(f"nvidia-smi had failed, and lists no GPU: {failure[0][:200]}")
    if lost:
        address, words = next(iter(lost.items()))
        raise ValueError(f"nvidia-smi gave up at the GPU {address}, and lists none: {words}")
    if has_heading:
        raise ValueError(f"its `nvidia-smi -q` is cut short, or describes no GPU in full; {_WHOLE}")
    if _TABLE.search(text):
        raise ValueError(
            f"it holds the table of plain `nvidia-smi`, which says too little; {_WHOLE}"
        )


def _require_whole(log: Element, gpus: dict[str, Element], lost: int) -> None:
    for address, gpu in gpus.items():
        if not address:
            raise ValueError("one of its GPUs has no PCI address")
        # Every driver prints the processes after all else that is read here.
        if gpu.find("processes") is None:
            raise ValueError(
                f"its `nvidia-smi -q` is cut short, within the GPU {address}; {_WHOLE}"
            )
    attached = (log.findtext("attached_gpus") or "").strip()
    if not gpus or (attached.isdecimal() and len(gpus) + lost < int(attached[:9])):
        raise ValueError(
            f"its `nvidia-smi -q` describes {len(gpus)} of {attached or 'the'} GPUs, so it is cut "
            f"short or was made with -i; {_WHOLE}"
        )


def _from_xml(run: str) -> Element:
    """What comes before the root element is left out, so no entity can be defined."""
    document, end, _ = run.partition(_XML_END)
    if not end:
        raise ValueError(f"its `nvidia-smi -q -x` is cut short: there is no {_XML_END}")
    try:
        return ElementTree.fromstring(document + end)
    except ElementTree.ParseError as error:
        raise ValueError(f"its `nvidia-smi -q -x` is not well-formed XML: {error}") from None


def _from_text(run: str) -> Element:
    log = Element("log")
    # The open elements, each with its indentation.
    path: list[tuple[int, Element]] = []
    margin = None
    for line in run.expandtabs(4).splitlines()[1:]:
        if not (words := line.strip()) or _LOST.match(words):
            continue
        indent = len(line) - len(line.lstrip())
        margin = indent if margin is None else margin
        heading = re.fullmatch(rf"GPU ({_ADDRESS})", words)
        if indent <= margin and not heading and log.find("gpu") is not None:
            break  # A prompt, or the output of the next command.
        while path and path[-1][0] >= indent:
            path.pop()
        label, _, value = f"{words} ".partition(" : ")
        tag = "gpu" if heading else re.sub(r"[^a-z0-9]+", "_", label.strip().lower())
        element = SubElement(path[-1][1] if path else log, tag, id=heading[1] if heading else "")
        element.text = value
        path.append((indent, element))
    return log
