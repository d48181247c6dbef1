"""The probe names NVML's queries in strings, where a misspelt one would read as "not supported"."""

import ast
import re
from pathlib import Path

import pynvml

from nodetally_probes.vendors import nvidia
from nodetally_probes.vendors.nvidia import fabric, health, sensors
from nodetally_probes.vendors.nvidia.gpu import Code

# Any string that is one word with an inner capital, such as `GetName` or `nvmlInit`.
_NAME = re.compile(r"[A-Za-z][a-z]+[A-Z]\w*")


def test_every_function_that_the_probe_names_is_pynvmls():
    names = set()
    folder = Path(nvidia.__file__).parent
    # A name that is wrong in smi_calls.py shows as a value that a replay lacks.
    for file in set(folder.glob("*.py")) - {folder / "cuda.py", *folder.glob("smi*.py")}:
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Constant(str(text)) if _NAME.fullmatch(text) and not text.endswith("Val"):
                    names.add(text if text.startswith("nvml") else f"nvmlDevice{text}")
                case ast.Attribute(ast.Name("pynvml"), name):
                    names.add(name)

    names -= {"nvmlDevice"}
    assert len(names) > 40
    assert {name for name in names if not hasattr(pynvml, name)} == set()


def test_field_ids_and_return_codes_are_pynvmls():
    ours = (*sensors.FIELDS, *health.ECC_TOTALS, *health.REMAPPED_ROWS, health.RECOVERY_ACTION)
    theirs = """MEMORY_TEMP TOTAL_ENERGY_CONSUMPTION PCIE_REPLAY_COUNTER POWER_AVERAGE
        POWER_DEFAULT_LIMIT POWER_CURRENT_LIMIT ECC_SBE_VOL_TOTAL ECC_DBE_VOL_TOTAL
        REMAPPED_COR REMAPPED_UNC REMAPPED_PENDING REMAPPED_FAILURE GET_GPU_RECOVERY_ACTION
        NVLINK_LINK_COUNT NVLINK_GET_STATE"""
    assert [*ours, fabric.LINK_COUNT, fabric.LINK_STATE] == [
        getattr(pynvml, f"NVML_FI_DEV_{name}") for name in theirs.split()
    ]
    for code in Code:
        name = "LIB_RM_VERSION_MISMATCH" if code is Code.VERSION_MISMATCH else code.name
        assert code == getattr(pynvml, f"NVML_ERROR_{name}")
