//! Hub ids, against a mock of the hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::packed::pack;
use crate::support::{assert_fails, entries, fixture, ftgen, report, scratch, succeed};

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct State {
    token: Option<&'static str>,
    /// Transfers of weights break off after this many bytes.
    bytes_per_transfer: Option<usize>,
    /// Weights from this offset on are never sent.
    stall_at: Option<usize>,
    ignores_ranges: bool,
    corrupts: bool,
    /// In place of the true one.
    hash: Option<&'static str>,
    /// Statuses for the next requests, last first. 0 closes the connection.
    faults: Vec<u16>,
    /// Text that is replaced in a small file, or in a range that ends before its file does.
    garbles: Option<(&'static str, &'static str)>,
    /// In place of [`COMMIT`].
    commit: Option<&'static str>,
    /// Served in place of the fixture.
    folder: Option<PathBuf>,
    requests: usize,
    weight_bytes_sent: usize,
}

struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
    folder: PathBuf,
}

impl Hub {
    fn serving(case: &str, state: State) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(state)));
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (folder, shared) = (fixture(case), state.clone());
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| _ = answer(&stream.unwrap(), &folder, &mut shared.lock().unwrap()));
        });
        Self { endpoint, state, home: scratch(), folder: fixture(case) }
    }

    fn ftgen(&self, subcommand: &str, model: &str) -> Command {
        let mut command = ftgen(subcommand, model);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path());
        command.env("NO_PROXY", "*").current_dir(self.home.path());
        command
    }

    fn pack(&self, model: &str) -> Command {
        let mut command = self.ftgen("pack", model);
        command.args(["-o", "packed"]);
        command
    }

    #[track_caller]
    fn assert_packs_right(&self, model: &str) {
        succeed(&mut self.pack(model));
        let (_folder, local) = pack(&self.folder);
        assert!(fs::read(self.home.path().join("packed")).unwrap() == fs::read(local).unwrap());
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    fn weight_bytes(&self) -> usize {
        self.folder.join("model.safetensors").metadata().unwrap().len() as usize
    }
}

/// Like the real hub, it redirects: small files within the site, and weights to storage, with their facts attached.
fn answer(mut stream: &TcpStream, folder: &Path, state: &mut State) -> std::io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let lines: Vec<_> = lines.collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let mut reply = |status: u16, headers: &str, length: usize, body: &[u8]| {
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n")?;
        stream.write_all(if method == "GET" { body } else { &[] })
    };
    state.requests += 1;
    match state.faults.pop() {
        Some(0) => return Ok(()),
        Some(status) => return reply(status, "retry-after: 0\r\n", 0, &[]),
        None => {}
    }
    if header("authorization") != state.token.map(|token| format!("Bearer {token}")).as_deref() {
        return reply(401, "", 0, &[]);
    }
    let (folder, commit) = (&state.folder.clone().unwrap_or(folder.into()), state.commit.unwrap_or(COMMIT));
    if path.starts_with(&format!("/api/models/{ID}/revision/")) {
        let files: Vec<_> =
            entries(folder).iter().map(|file| json!({"rfilename": file.file_name().unwrap().to_str()})).collect();
        let listing = json!({"siblings": files}).to_string();
        return reply(200, "", listing.len(), listing.as_bytes());
    }
    let (place, name) = path.rsplit_once('/').unwrap();
    let is_listing = ["main", commit].iter().any(|revision| place == format!("/{ID}/resolve/{revision}"));
    let Some(mut bytes) = fs::read(folder.join(name)).ok().filter(|_| is_listing || place == "/stored") else {
        return reply(404, &if is_listing { format!("x-repo-commit: {commit}\r\n") } else { String::new() }, 0, &[]);
    };
    let (is_weights, length) = (!name.ends_with(".json"), bytes.len());
    let as_in_git = Sha1::new_with_prefix(format!("blob {length}\0")).chain_update(&bytes).finalize().to_vec();
    let hash = if is_weights { Sha256::digest(&bytes).to_vec() } else { as_in_git };
    let hash: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
    let hash = state.hash.unwrap_or(&hash);
    let is_whole = header("range").is_some_and(|range| range.ends_with(&format!("-{}", length - 1)));
    if let Some((old, new)) = state.garbles.filter(|_| !is_weights || !is_whole)
        && let Some(at) = bytes.windows(old.len()).position(|window| window == old.as_bytes())
    {
        bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
    }
    let linked = format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {length}\r\n");
    if is_listing {
        return reply(307, &format!("location: /stored/{name}\r\n{}", if is_weights { &linked } else { "" }), 0, &[]);
    }
    if !is_weights {
        return reply(200, &format!("x-repo-commit: {commit}\r\netag: W/\"{hash}\"\r\n"), length, &bytes);
    }
    let range = header("range").filter(|_| !state.ignores_ranges).map(|range| {
        let (first, last) = range.strip_prefix("bytes=").unwrap().split_once('-').unwrap();
        first.parse().unwrap()..last.parse::<usize>().unwrap() + 1
    });
    let (status, range) = range.map_or((200, 0..length), |range| (206, range));
    bytes[length - 1] ^= u8::from(state.corrupts);
    let cut = [state.bytes_per_transfer.map(|most| range.start + most), state.stall_at].into_iter().flatten();
    let body = &bytes[range.start..cut.fold(range.end, usize::min).max(range.start)];
    state.weight_bytes_sent += body.len();
    reply(status, "", range.len(), body)
}

#[test]
fn inspecting_reads_headers_alone() {
    let hub = Hub::serving("containers/modelopt_1856", State::default());
    assert_eq!(report(&mut hub.ftgen("inspect", ID)), report(&mut ftgen("inspect", &hub.folder)));
    let header = u64::from_le_bytes(fs::read(hub.folder.join("model.safetensors")).unwrap().as_chunks().0[0]);
    assert!(hub.state().weight_bytes_sent < header as usize + 100);
}

#[test]
fn building_reads_headers_alone() {
    let hub = Hub::serving("containers/deepseek_v4", State::default());
    succeed(hub.ftgen("build", ID).args(["-o", "bundle", "--gpu", "none"]));
    assert!(hub.state().weight_bytes_sent < hub.weight_bytes() / 50);
}

#[test]
fn weights_go_to_the_standard_cache_and_are_not_fetched_twice() {
    let hub = Hub::serving("families/qwen3_moe", State::default());
    hub.assert_packs_right(ID);
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), COMMIT);
    let links = entries(&hub.cache().join("snapshots").join(COMMIT));
    assert!(links.len() > 2);
    for link in links {
        assert!(link.read_link().unwrap().starts_with("../../blobs"));
        assert!(fs::read(&link).unwrap() == fs::read(hub.folder.join(link.file_name().unwrap())).unwrap());
    }
    hub.state().weight_bytes_sent = 0;
    hub.assert_packs_right(ID);
    hub.state().requests = 0;
    succeed(hub.pack(ID).env("HF_HUB_OFFLINE", "1"));
    succeed(hub.pack(ID).env("TRANSFORMERS_OFFLINE", "1"));
    assert_eq!(hub.state().requests, 0);
    succeed(hub.pack(ID).env("HF_HOME", "elsewhere").env("HF_HUB_CACHE", hub.home.path().join("hub")));
    let state = hub.state();
    assert_eq!((state.requests, state.weight_bytes_sent), (2, 0), "one redirected request asks where main stands");
}

#[test]
fn a_gguf_file_of_a_repository_opens_with_its_shards() {
    let hub = Hub::serving("ggml_types/sharded", State::default());
    succeed(&mut hub.ftgen("inspect", ID));
    let model = format!("{ID}/{}", entries(&hub.folder)[1].file_name().unwrap().display());
    hub.assert_packs_right(&model);
    succeed(hub.pack(&model).env("HF_HUB_OFFLINE", "1"));
}

#[test]
fn a_download_resumes_within_a_run_and_across_runs() {
    let state = State { bytes_per_transfer: Some(30_000), stall_at: Some(100_000), ..State::default() };
    let hub = Hub::serving("containers/awq", state);
    assert_fails(&mut hub.pack(ID), &["broke off at 100000", "resume"]);
    hub.state().stall_at = None;
    hub.assert_packs_right(ID);
    assert!(hub.state().weight_bytes_sent < hub.weight_bytes() + 10_000);
}

#[test]
fn a_mirror_without_ranges_works() {
    Hub::serving("containers/awq", State { ignores_ranges: true, ..State::default() }).assert_packs_right(ID);
}

#[test]
fn a_damaged_download_is_not_kept() {
    let hub = Hub::serving("containers/awq", State { corrupts: true, ..State::default() });
    assert_fails(&mut hub.pack(ID), &["model.safetensors", "checksum"]);
    hub.state().corrupts = false;
    hub.assert_packs_right(ID);
}

#[test]
fn a_gated_model_takes_the_token_from_the_variable_or_the_login() {
    let hub = Hub::serving("containers/awq", State { token: Some("made-up"), ..State::default() });
    assert_fails(&mut hub.ftgen("inspect", ID), &["401", "HF_TOKEN"]);
    succeed(hub.ftgen("inspect", ID).env("HF_TOKEN", "made-up"));
    succeed(hub.ftgen("inspect", ID).env("HUGGING_FACE_HUB_TOKEN", "made-up").env("HF_HOME", "elsewhere"));
    fs::write(hub.home.path().join("token"), "made-up\n").unwrap();
    hub.assert_packs_right(ID);

    // An expired token does not bar a public model.
    hub.state().token = None;
    succeed(hub.ftgen("inspect", ID).env("HF_HUB_CACHE", "empty"));
}

#[test]
fn what_the_hub_lacks_or_garbles_is_named() {
    let hub = Hub::serving("containers/awq", State { hash: Some("../../../escape"), ..State::default() });
    assert_fails(&mut hub.ftgen("inspect", ID), &["does not answer like the Hugging Face hub"]);
    assert_fails(&mut hub.ftgen("inspect", "owner/other"), &["owner/other", "the hub has no config.json"]);
    assert_fails(hub.ftgen("inspect", ID).args(["--revision", "v2"]), &["revision"]);
    assert_fails(hub.ftgen("inspect", ID).args(["--revision", "../v2"]), &["no branch, tag or commit"]);
    hub.state().requests = 0;
    assert_fails(hub.ftgen("inspect", ID).env("HF_HUB_OFFLINE", "1"), &["HF_HUB_OFFLINE"]);
    for path in ["./owner/model", "models/absent.gguf", "a/b/c", "../b"] {
        assert_fails(&mut hub.ftgen("inspect", path), &["no file or folder"]);
    }
    assert_eq!(hub.state().requests, 0);
}

#[test]
fn passing_faults_are_tried_again_and_lasting_ones_leave_the_cache_usable() {
    let hub = Hub::serving("containers/awq", State { faults: vec![503, 0, 429], ..State::default() });
    hub.assert_packs_right(ID);
    hub.state().faults = vec![503; 10];
    hub.assert_packs_right(ID);
    assert_fails(hub.pack(ID).env("HF_HUB_CACHE", "empty"), &["HTTP 503"]);
}

#[test]
fn small_files_and_headers_are_checked_too() {
    for (garbles, words) in
        [(("qwen3_moe", "qwen2_moe"), "config.json arrived damaged"), (("q_proj.weight\":{", "x_proj"), "header of")]
    {
        let hub = Hub::serving("families/qwen3_moe", State { garbles: Some(garbles), ..State::default() });
        assert_fails(&mut hub.pack(ID), &[words]);
        hub.state().garbles = None;
        hub.assert_packs_right(ID);
    }
}

#[test]
fn main_moves() {
    let hub = Hub::serving("containers/awq", State::default());
    hub.assert_packs_right(ID);
    let (commit, folder) = ("89abcdef0123456789abcdef0123456789abcdef", fixture("containers/floats"));
    *hub.state() = State { commit: Some(commit), folder: Some(folder.clone()), ..State::default() };
    assert_eq!(report(&mut hub.ftgen("inspect", ID)), report(&mut ftgen("inspect", folder)));
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), commit);
}

#[test]
fn a_repository_s_quantizations_are_planned_in_rows_and_chosen_by_tag() {
    let folder = scratch();
    let files = [
        ("m-Q4_K.gguf", "ggml_types/small"),
        ("m-UD-Q4_K.gguf", "dialects/ds4"),
        ("m-IQ9.gguf", "refused/fork"),
        ("mmproj.gguf", "refused/fork"),
    ];
    for (name, case) in files {
        fs::copy(fixture(case).join("model.gguf"), folder.path().join(name)).unwrap();
    }
    let hub = Hub::serving("containers/awq", State { folder: Some(folder.path().into()), ..State::default() });
    assert_eq!(
        report(&mut hub.ftgen("inspect", "https://huggingface.co/owner/model:q4_k"))["architecture"],
        "qwen3moe"
    );
    assert_eq!(report(&mut hub.ftgen("inspect", "owner/model:UD-Q4_K"))["architecture"], "deepseek41");
    assert_fails(&mut hub.ftgen("inspect", ID), &["OWNER/MODEL:Q4_K_M", "m-UD-Q4_K.gguf"]);
    let planned = report(hub.ftgen("plan", ID).args(["--vram", "0"]));
    assert_eq!(planned["plans"].as_array().unwrap().len(), 2);
    assert!(planned["plans"][0]["command"].as_str().unwrap().contains("--hf-repo owner/model --hf-file m-Q4_K.gguf"));
    assert!(planned["refused"][0]["reason"].as_str().unwrap().contains("ik_llama.cpp"));
    assert!(!hub.cache().join("blobs").exists());
}
