"""Signs that a package is absent, or does not match the rest."""

from inspan.core.errors import Cause
from inspan.diagnosis.logs import setup
from inspan.diagnosis.logs.course import DIED
from inspan.diagnosis.logs.sign import Confidence, Sign, either
from inspan.diagnosis.logs.signs.cards import NO_GPU

_BUILT_FOR_ANOTHER = either(
    r"undefined symbol: \w",
    r"version [a-z]{3,10}_[\d.]+ not found \(required by",
    r"version (?:glibcxx|glibc|cxxabi)_[\d.]+ not found",
    r"operator torchvision::nms does not exist",
    r"compiled with different cuda (?:major)? versions",
    r"mismatches the version that was used to compile pytorch",
    r"numpy\.dtype size changed|compiled using numpy 1\.x cannot be run",
    r"(?:import|os)error[:(] lib(?:cudart|cublas|nvrtc|amdhip64|hipblas|c10_|torch_)\w*\.so",
)
_TOO_OLD = either(
    r"is required for a normal functioning of this module, but found",
    r"importerror: \w+ version is wrong",
)
# vLLM only warns when its extension does not load, and fails at the first use.
_NO_OPERATOR = r"_opnamespace _\w+ object has no attribute"

SIGNS = (
    Sign(
        Cause.MISSING_MODULE,
        "vLLM recognises an AMD card through the amdsmi package, which is not installed.",
        r"no module named amdsmi",
        given=(NO_GPU, either(setup.ROCM, r"failed to import from amdsmi")),
        survivable=True,
        fix="Install amdsmi from your ROCm: pip install /opt/rocm/share/amd_smi",
    ),
    Sign(
        Cause.VERSION_SKEW,
        "vLLM's extension was built for other libraries than those installed.",
        _BUILT_FOR_ANOTHER,
        given=(_NO_OPERATOR,),
    ),
    Sign(
        Cause.MISSING_MODULE,
        "vLLM's compiled extension is not installed.",
        r"no module named vllm\._\w*c",
        given=(_NO_OPERATOR,),
    ),
    Sign(
        Cause.VERSION_SKEW,
        "A compiled package was built for other libraries than those installed.",
        _BUILT_FOR_ANOTHER,
        survivable=True,
        in_warnings=False,
    ),
    Sign(
        Cause.VERSION_SKEW,
        "The nodes run different versions.",
        either(
            r"version mismatch: the cluster was started with",
            r"mismatched [nr]ccl version",
            r"(?:python|ray) (?:minor)? versions? differs? between client and server",
        ),
        survivable=True,
    ),
    Sign(
        Cause.VERSION_SKEW,
        "The ranks load different versions of NCCL or RCCL.",
        setup.mixed_nccl,
        given=(either(DIED, r"message truncated"), setup.SEVERAL_NODES),
        confidence=Confidence.LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.VERSION_SKEW,
        "A rank got a message of the wrong size, as when nodes differ in NCCL or its settings.",
        r"message truncated: receiv(?:ed|ing) \d+ bytes instead of",
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.VERSION_SKEW,
        "Two installed packages do not fit each other.",
        either(
            r"importerror: cannot import name",
            _TOO_OLD,
            r"tokenizer\w* has no attribute all_special_tokens_extended",
            r"cant get attribute \w+ on <module (?:vllm|sglang|ray|torch|transformers)",
            r"attributeerror: module (?:torch|triton|transformers)[\w.]* has no attribute",
            r"torch not compiled with cuda enabled",
            r"is already used by a transformers config",
            r"version \(?[\w.+]+\)? does not match flashinfer",
            r"is installed with version [\w.+]+, which is less than the minimum",
        ),
        unless=(r"from partially initialized module (?:vllm|sglang) \(most likely",),
        confidence=Confidence.LIKELY,
        survivable=True,
        in_warnings=False,
    ),
    Sign(
        Cause.MISSING_MODULE,
        "Python could not find a package that the program needs.",
        either(
            r"(?:modulenotfound|import|system) error: no module named",
            r"python[\d.]*: no module named",
            r"packagenotfounderror: no package metadata",
            r"(?:importerror|oserror): lib[\w.+-]+: cannot open shared object",
            r"(?:ray is required|failed to import ray|ray is not installed|unable to load ray)",
            r"error: [\w-]{1,30} is not installed",
            r"(?:import|modulenotfound)error: .{0,80} (?:please|pip) install",
            r"(?:ray|vllm): command not found",
            r"no such file or directory: (?:ninja|nvcc|hipcc)|could not find nvcc and default",
            r"requires the following packages that were not found",
            r"importerror: .{0,60} requires the \w+ library",
        ),
        unless=(_TOO_OLD,),
        survivable=True,
        in_warnings=False,
    ),
)
