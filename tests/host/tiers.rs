use ftgen_runtime::cpu::tier::{Arch, Machine, Tier};

const XEON: Machine = Machine { arch: Arch::X86_64, has: |_| true, permit_tiles: || Ok(()) };
const ZEN_3: Machine = Machine { has: |name| !name.contains("512") && !name.contains("vnni"), ..XEON };

#[test]
fn names_ignore_case_and_separators() {
    assert_eq!("AVX-512-vnni".parse::<Tier>().unwrap(), Tier::Avx512Vnni);
    assert_eq!("avxvnni".parse::<Tier>().unwrap(), Tier::AvxVnni);
    for tier in Tier::ALL {
        assert_eq!(tier.name().parse::<Tier>().unwrap(), tier);
        assert_eq!(serde_json::to_value(tier).unwrap(), tier.name());
    }
    assert!("sse9".parse::<Tier>().unwrap_err().to_string().contains("avx2"));
}

#[test]
fn a_bundle_from_a_newer_processor_falls_back() {
    assert_eq!(XEON.choose(None, |_| true).unwrap(), (Tier::Amx, vec![]));
    assert_eq!(ZEN_3.choose(None, |_| true).unwrap(), (Tier::Avx2, vec![]));
    let (tier, reasons) = ZEN_3.choose(None, |tier| matches!(tier, Tier::Amx | Tier::Portable)).unwrap();
    assert_eq!(tier, Tier::Portable);
    assert!(reasons[0].contains("--cpu avx2"), "{reasons:?}");
    assert!(ZEN_3.choose(None, |tier| tier == Tier::Amx).unwrap_err().to_string().contains("--cpu avx2"));
}

#[test]
fn amx_that_the_os_withholds_falls_back_and_says_why() {
    let machine = Machine { permit_tiles: || Err("denied".into()), ..XEON };
    assert_eq!(machine.choose(None, |_| true).unwrap(), (Tier::Avx512Vnni, vec!["amx is not used: denied".into()]));
    assert!(machine.choose(Some(Tier::Amx), |_| true).unwrap_err().to_string().contains("denied"));
}

#[test]
fn a_tier_asked_for_is_never_swapped() {
    assert!(ZEN_3.choose(Some(Tier::Avx512), |_| true).unwrap_err().to_string().contains("avx512f"));
    assert!(XEON.choose(Some(Tier::Neon), |_| true).unwrap_err().to_string().contains("AArch64"));
}

#[test]
fn arm_has_its_own_portable_tier() {
    let graviton_2 = Machine { arch: Arch::Aarch64, has: |name| name != "i8mm", ..XEON };
    assert_eq!(graviton_2.choose(None, |_| true).unwrap().0, Tier::Neon);
    assert_eq!(graviton_2.choose(Some(Tier::Portable), |_| true).unwrap().0, Tier::PortableArm);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn detection_agrees_with_linux() {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let listed = |flags: &[&str]| flags.iter().all(|flag| info.split_whitespace().any(|word| word == *flag));
    assert_eq!(Tier::Avx2.check().is_ok(), listed(&["avx2", "fma"]));
    assert_eq!(Tier::AvxVnni.check().is_ok(), listed(&["avx_vnni"]));
    assert_eq!(Tier::Avx512.check().is_ok(), listed(&["avx512bw", "avx512vl"]));
    assert_eq!(Tier::Avx512Vnni.check().is_ok(), listed(&["avx512_vnni", "avx512vbmi", "avx512_bf16"]));
    assert_eq!(Tier::Amx.check().is_ok(), listed(&["amx_int8", "amx_bf16"]));
}
