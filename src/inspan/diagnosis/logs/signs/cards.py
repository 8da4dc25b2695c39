"""Signs that a card cannot be opened, or has no code to run."""

from inspan.core.errors import Cause
from inspan.diagnosis.logs import setup
from inspan.diagnosis.logs.sign import Confidence, Sign, either

_NO_CODE = either(
    r"invalid device function",
    r"invalid kernel file",
    r"no kernel image is available",
    r"device kernel image is invalid",
    r"(?:hip|cuda) error (?:nobinaryforgpu|invaliddevicefunction|invalidkernelfile|nokernelimage)",
    r"cuda_error_no_binary_for_gpu",
    r"unable to find code object for all current devices",
    r"rocblas error: (?:cannot read|could not load) [\w/.+-]{0,200} tensilelibrary",
    r"illegal seek for gpu arch",
    r"no such file or directory for gpu arch",
)
# These also appear where another library takes over, or for a card that is not in use.
_CODE_NOT_FOUND = either(
    r"no compatible code objects found for",
    r"hip_global\.cpp.{0,80} cannot find symbol with name",
    r"blaslt error: (?:cannot read|could not load) [\w/.+-]{0,200} tensilelibrary",
)
_TRITONS_CODE_REFUSED = r"triton error \[cuda\]: device kernel image is invalid"
_GPU_FAULT = either(
    r"memory access fault by gpu",
    r"hsa_status_error_(?:invalid_isa|illegal_instruction|memory_aperture_violation|exception)",
    r"hsa_status_error_invalid_code_object",
    r"hip error: (?:an illegal memory access|shared object initialization failed|unspecified)",
    r"hw exception by gpu",
    r"illegal (?:opcode|instruction) in command stream",
    r"segmentation fault|segfault encountered",
)
NO_GPU = either(
    r"no (?:hip|cuda) gpus are available",
    r"failed to infer device type",
    r"device string must not be empty",
    r"no (?:rocm|cuda)-capable device is detected",
    r"(?:hip|cuda) error no device",
    r"no accelerator \(cuda, xpu",
    r"could not initialize tensile host: no devices found",
    r"processgroupnccl is only supported with gpus, no gpus found",
    r"0 active drivers \(\[\]\)",
    r"torch\.cuda\.is_available\(\) is false",
    r"setting the available devices to be zero",
)
_BAD_ORDINAL = either(
    r"invalid device ordinal",
    r"device >= 0 && device < num_gpus",
    r"assertionerror: invalid device id",
    r"local_?rank \d+ is out of bounds",
)
_BAD_INDEX = r"physical_device_id = device_ids\[device_id\]"
_ROCR_SET = r"rocr_visible_devices [=:] (?:\d|gpu-)"
_HIP_OR_CUDA_SET = r"(?:hip|cuda)_visible_devices [=:] \d"
_ANY_VISIBLE = r"(?:rocr|hip|cuda)_visible_devices"
_UNDER_RAY = r"rayworker|ray::|raytaskerror"

SIGNS = (
    Sign(
        Cause.GFX_OVERRIDE_WRONG,
        "GPU code failed while ROCm took the card for one of another family.",
        either(_NO_CODE, _CODE_NOT_FOUND, _GPU_FAULT),
        given=(setup.foreign_override,),
    ),
    Sign(
        Cause.GFX_OVERRIDE_WRONG,
        "ROCm could not use the value of HSA_OVERRIDE_GFX_VERSION.",
        r"hsa_override_gfx_version [\w.]{0,12} is invalid",
    ),
    Sign(
        Cause.GFX_OVERRIDE_WRONG,
        "ROCm found no GPU, and HSA_OVERRIDE_GFX_VERSION holds a name where it takes numbers.",
        NO_GPU,
        given=(r"hsa_override_gfx_version [=:] gfx\d",),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.DRIVER_MISMATCH,
        "The driver refused a kernel that Triton had just compiled, as one that is too old does.",
        _TRITONS_CODE_REFUSED,
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.GPU_ARCH_MISSING,
        "A library has no code for this GPU.",
        _NO_CODE,
        unless=(_TRITONS_CODE_REFUSED,),
    ),
    Sign(
        Cause.GFX_OVERRIDE_WRONG,
        "GPU code faulted while HSA_OVERRIDE_GFX_VERSION was set.",
        either(_NO_CODE, _GPU_FAULT),
        given=(setup.OVERRIDE,),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.GPU_ARCH_MISSING,
        "The software was not built for this GPU.",
        either(
            r"sm_\d+ is not compatible with the current pytorch installation",
            r"pytorch no longer supports this gpu because it is too old",
            r"unsupported gpu architecture compute_\d+|value sm_\d+a? is not defined for option",
            r"flashattention only supports ampere gpus|requires gpus with sm\d+ or higher",
            r"one of gpu archs of .{0,40} is invalid or not supported",
            r"hsa_status_error_invalid_isa",
            r"unsupported gpu architecture detected gfx",
            _CODE_NOT_FOUND,
        ),
        confidence=Confidence.LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.TRITON_UNUSABLE,
        "Triton cannot compile for this GPU, or has no C compiler.",
        either(
            r"unsupported target: gfx",
            r"is not a recognized processor for this target",
            r"failed to find c compiler",
            r"fatal error: python\.h: no such file",
        ),
        survivable=True,
    ),
    Sign(
        Cause.DRIVER_MISMATCH,
        "The NVSwitch fabric manager is not running, or does not match the driver.",
        r"error 802: system not yet initialized|(?:error:|failure \d*) system not yet initialized",
        fix="Install the nvidia-fabricmanager of the driver's own version, and start its service.",
    ),
    Sign(
        Cause.DRIVER_MISMATCH,
        "RCCL refuses to run on this GPU's firmware as it is set up.",
        r"hsa_no_scratch_reclaim=1 must be set",
        survivable=True,
        fix="Set HSA_NO_SCRATCH_RECLAIM=1, or update the amdgpu driver and its firmware.",
    ),
    Sign(
        Cause.DRIVER_MISMATCH,
        "The GPU libraries do not fit the installed driver.",
        either(
            r"driver version is insufficient for (?:cuda|hip) runtime",
            r"nvidia driver on your system is too old",
            r"unsupported display driver / cuda driver combination",
            r"forward compatibility was attempted on non supported hw",
            r"ptx was compiled with an unsupported toolchain",
            r"driver/library version mismatch|nvmlerror_librmversionmismatch",
            r"nvml/rm version mismatch|nvrm: api mismatch",
            r"unsatisfied condition: cuda>=",
            r"cudaerror(?:insufficientdriver|systemdrivermismatch|unsupportedptxversion)",
            r"api call is not supported in the installed cuda driver",
            r"undefined symbol: (?:cu(?:tensormap|mem|device|ctx|launch|func|library)|nvml)",
            r"incompatible kernel and userspace",
        ),
        survivable=True,
    ),
    Sign(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "The variables that choose GPUs disagree.",
        either(
            r"please use hip_visible_devices instead of rocr_visible_devices",
            r"inconsistent values found\. please use either hip_visible_devices",
            r"inconsistent gpu visibility env",
            r"hip_visible_devices contains more devices than rocr_visible_devices",
            r"please dont set rocr_visible_devices when",
            r"conflicting visibility of agent",
            r"assert (?:val == cuda_val|cuda_val == val)",
            r"_visible_devices is set to empty string",
            r"error setting \w+_visible_devices: local range",
            r"attempting to start raylet with .{0,40}_visible_devices contains",
            r"invalid literal for int\(\) with base 10: (?:gpu|mig)-",
        ),
    ),
    Sign(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "Two ranks were given the same GPU.",
        r"duplicate gpu detected: rank|multiple ranks are using the same gpu",
        fix="Give each rank a GPU of its own. Check that HIP_VISIBLE_DEVICES or "
        "CUDA_VISIBLE_DEVICES shows enough cards, and that only one of the two is set.",
    ),
    Sign(
        Cause.VERSION_SKEW,
        "A build for NVIDIA cards is installed on a machine with an AMD card.",
        r"found no nvidia driver on your system|libcuda\.so(?:\.1)?: cannot open shared object",
        given=(setup.AMD_CARD,),
        unless=(r"nvidia (?:geforce|rtx|[ahl]\d)",),
        survivable=True,
        in_warnings=False,
        fix="Install the ROCm builds of PyTorch and of the server.",
    ),
    Sign(
        Cause.GPU_NOT_ACCESSIBLE,
        "The driver is absent, or its device files cannot be opened.",
        either(
            r"unable to open /dev/kfd",
            r"/dev/(?:kfd|dri/renderd\d+|nvidia\w+):? (?:permission denied|no such file)",
            r"(?:permission denied|operation not permitted): /dev/(?:kfd|dri|nvidia)",
            r"rock module is not loaded",
            r"is not member of (?:render|video) group",
            r"amdgpu not found in modules|amdsmi_status_(?:driver_not_loaded|no_perm)",
            r"found no nvidia driver on your system",
            r"nvidia driver was not detected",
            r"couldnt communicate with the nvidia driver",
            r"failed to initialize nvml: (?:unknown error|insufficient perm|gpu access blocked)",
            r"could not select device driver",
            r"nvmlerror_(?:drivernotloaded|nopermission)|nvml error: driver not loaded",
        ),
        survivable=True,
    ),
    Sign(
        Cause.GPU_NOT_ACCESSIBLE,
        "NVIDIA's driver library is not in this container, or not on this machine.",
        r"(?:importerror[:(]|oserror:) libcuda\.so(?:\.1)?: cannot open shared object",
        survivable=True,
    ),
    Sign(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "A rank found no GPU, with two of the variables that choose GPUs set at once.",
        either(_BAD_ORDINAL, NO_GPU),
        given=(_ROCR_SET, _HIP_OR_CUDA_SET),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "A rank asked for a GPU that Ray had hidden from it.",
        _BAD_ORDINAL,
        given=(_UNDER_RAY,),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "A rank asked for a GPU beyond those that it was allowed to see.",
        _BAD_ORDINAL,
        given=(_ANY_VISIBLE,),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "A rank asked for a GPU beyond those that its variable lists.",
        _BAD_INDEX,
        given=(r"indexerror: list index out of range",),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.NOT_ENOUGH_GPUS,
        "A rank asked for a GPU that this machine does not have.",
        _BAD_ORDINAL,
        unless=(_ANY_VISIBLE, _UNDER_RAY),
        confidence=Confidence.LIKELY,
    ),
    Sign(
        Cause.GPU_NOT_ACCESSIBLE,
        "The program found no GPU.",
        NO_GPU,
        confidence=Confidence.LIKELY,
        survivable=True,
    ),
)
