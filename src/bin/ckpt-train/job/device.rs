//! Devices by the names that users type.

use candle_core::{Device, DeviceLocation};
use ckpt_train::{Error, Result};

/// Opens `cpu`, `cuda`, `cuda:N`, or for `auto` the first GPU if there is one and else the CPU.
pub(crate) fn select(name: &str) -> Result<Device> {
    select_for(name, 0)
}

/// As [`select`], but with no ordinal a process takes the GPU of its `local_rank`, or the only one that it is shown.
pub(crate) fn select_for(name: &str, local_rank: usize) -> Result<Device> {
    let own = || if gpu_count() == Ok(1) { 0 } else { local_rank };
    let ordinal = match name {
        "cpu" => return Ok(Device::Cpu),
        "auto" if gpu_count().is_err() => return Ok(Device::Cpu),
        "auto" | "cuda" => own(),
        _ if is_metal(name) => {
            return Err(Error::Input(format!(
                "cannot use device `{name}`: Metal is not supported; on a Mac, use --device cpu"
            )));
        }
        _ => ordinal(name)
            .ok_or_else(|| Error::Input(format!("unknown device `{name}`; use cpu, cuda, cuda:N or auto")))?,
    };
    let refusal = |cause: String| Error::Input(format!("cannot use device `{name}`: {cause}"));
    let count = gpu_count().map_err(|cause| refusal(format!("{cause}, or use --device cpu")))?;
    if ordinal >= count {
        let last = count - 1;
        return Err(refusal(format!("the last visible GPU is cuda:{last}; check CUDA_VISIBLE_DEVICES")));
    }
    let device = Device::new_cuda(ordinal).map_err(|cause| {
        refusal(format!("{cause}; see with nvidia-smi whether the GPU is full or busy, or use --device cpu"))
    })?;
    #[cfg(feature = "cuda")]
    if let Device::Cuda(gpu) = &device {
        // SAFETY: the two events that this spares every tensor order its uses across streams.
        // Candle has a stream for each thread, and the command uses this device from one thread only.
        unsafe { gpu.disable_event_tracking() };
    }
    Ok(device)
}

/// By Candle's name for it or PyTorch's, with or without an ordinal.
fn is_metal(name: &str) -> bool {
    let kind = name.split_once(':').map_or(name, |(kind, _)| kind);
    kind.eq_ignore_ascii_case("metal") || kind.eq_ignore_ascii_case("mps")
}

fn ordinal(name: &str) -> Option<usize> {
    if name == "cuda" { Some(0) } else { name.strip_prefix("cuda:")?.parse().ok() }
}

/// Whether `name` asks for a GPU, and this build or this machine has none.
pub(crate) fn is_absent_card(name: &str) -> bool {
    ordinal(name).is_some() && gpu_count().is_err()
}

/// The name that [`select`] takes for `device`.
pub(crate) fn name(device: &Device) -> String {
    match device.location() {
        DeviceLocation::Cpu => "cpu".into(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { gpu_id } => format!("metal:{gpu_id}"),
    }
}

/// How many CUDA GPUs there are, or why there is none and what to do about it.
#[cfg(feature = "cuda")]
fn gpu_count() -> Result<usize, String> {
    let advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES";
    match candle_core::cuda::cudarc::driver::CudaContext::device_count() {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) => Err(format!("the driver sees no GPU; {advice}")),
        Err(cause) => Err(format!("the driver sees no GPU ({:?}); {advice}", cause.0)),
    }
}

#[cfg(not(feature = "cuda"))]
fn gpu_count() -> Result<usize, String> {
    Err("this build has no CUDA; build it again with `--features cuda` or `--features cudnn`".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(name: &str) -> String {
        match select(name) {
            Err(Error::Input(message)) => message,
            other => panic!("{name} gave {other:?}"),
        }
    }

    #[test]
    fn a_bad_name_is_refused_with_the_good_ones() {
        for name in ["gpu", "cuda:", "cuda:-1", "cuda:one", ""] {
            assert!(refusal(name).contains("use cpu, cuda, cuda:N or auto"));
        }
    }

    #[test]
    fn metal_is_refused_by_either_name() {
        for name in ["metal", "mps", "metal:0", "mps:0", "MPS"] {
            let message = refusal(name);
            assert!(
                message.contains("Metal is not supported") && message.contains("--device cpu"),
                "{message}"
            );
        }
    }

    #[test]
    #[cfg(not(feature = "cuda"))]
    fn a_cpu_build_takes_the_cpu_and_says_how_to_get_cuda() {
        assert_eq!(name(&select("auto").unwrap()), "cpu");
        assert!(refusal("cuda").contains("--features cuda"));
        assert!(refusal("cuda:1").contains("--features cuda"));
    }
}
