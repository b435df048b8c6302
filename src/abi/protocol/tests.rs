use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn wire(frame: Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.write(&mut bytes).unwrap();
    bytes
}

fn requests() -> impl Strategy<Value = Request> {
    let pair = any::<[[u8; 16]; 2]>().prop_map(|[old, new]| GpuPair { old: Uuid(old), new: Uuid(new) });
    let step = prop_oneof![
        any::<u32>().prop_map(|timeout_ms| Step::Lock { timeout_ms }),
        Just(Step::Checkpoint),
        vec(pair, 0..64).prop_map(|device_map| Step::Restore { device_map }),
        Just(Step::Unlock),
    ];
    prop_oneof![
        proptest::sample::select(vec![
            Request::Page,
            Request::State,
            Request::KeepLock,
            Request::DropClients,
            Request::AllowDirect,
            Request::Headroom,
            Request::Pause { admit: Admit::OneLaunch, wait_us: 7 },
            Request::Resume,
            Request::Peers,
            Request::Detach,
            Request::Attach,
            Request::KeepContext { bytes: 1 << 40 },
            Request::Block(7),
            Request::SaveWindow(Window { start: 3, end: 7 }),
            Request::LoadWindow(Window { start: 3, end: 7 }),
            Request::DropCache { wait_ms: 7 },
            Request::HasRoom { bytes: 1 << 40 },
            Request::AwaitMemory,
            Request::AwaitClearing,
            Request::NoMoreMemory,
            Request::LoadPreloaded,
            Request::Idleness,
            Request::ResumeSleep,
            Request::Sleep { idle_ms: 1 << 40 },
        ]),
        any::<([u8; 16], u32, u32, u16)>().prop_flat_map(|(token, extent, index, length)| {
            let (piece, store, manifest) = (Piece { extent, index }, "s3://é".to_owned(), length.to_string());
            proptest::sample::select(vec![
                Request::Extents,
                Request::Read(piece),
                Request::Release(StoredPlace {
                    checkpoint: index.into(),
                    token,
                    process: extent,
                    store,
                    manifest,
                }),
                Request::Write { token, piece, length: length.into() },
                Request::FinishFetch { token },
                Request::FetchAllButBlocks { token },
            ])
        }),
        any::<(u32, u32)>().prop_map(|(wait_ms, lease_ms)| Request::Begin { wait_ms, lease_ms }),
        (step, any::<u32>()).prop_map(|(step, cpu_sharers)| Request::Step { step, cpu_sharers }),
    ]
}

/// Released shims read these bytes, so they must never change.
#[test]
fn version_one_is_frozen() {
    let lock = Request::Step { step: Step::Lock { timeout_ms: 258 }, cpu_sharers: 1 };
    assert_eq!(wire(lock.encode()), b"CUWK\x01\0\x04\0\x08\0\0\0\x01\0\0\0\x02\x01\0\0");
    let locked = Reply::State(Ok(State::Locked));
    assert_eq!(wire(locked.encode()), b"CUWK\x01\0\x82\0\x08\0\0\0\0\0\0\0\x01\0\0\0");
}

#[test]
fn replies_round_trip() {
    let failure = Reply::State(Err(CudaError::NOT_READY));
    for reply in [
        Reply::Done,
        Reply::Page(vec![7; 4096]),
        failure,
        Reply::Busy,
        Reply::Extents {
            checkpoint: 1 << 40,
            extents: vec![Extent { id: BLOCK_CACHE, address: 1 << 46, length: 3 }; 2],
        },
        Reply::Bytes(7),
        Reply::Declined,
        Reply::Paused { is_idle: true },
        Reply::Peers(
            [true, false]
                .map(|has_exited| Peer { id: crate::abi::peer::PeerId::new(u64::MAX, 7), has_exited })
                .to_vec(),
        ),
        Reply::Headroom { bytes: 1 << 40, hugetlb: 3 },
        Reply::Cache(CacheAnswer::NoListener),
        Reply::Block(SavedBlock { count: 3, gpu_address: 1 << 40, offset: Some(0) }),
        Reply::Block(SavedBlock { count: 3, gpu_address: 1 << 40, offset: None }),
        Reply::DirectFailed(CudaError::OUT_OF_MEMORY),
        Reply::Unsupported { newest_version: 9 },
    ] {
        assert_eq!(Reply::decode(Frame::read(&mut &wire(reply.encode())[..]).unwrap()), Some(reply));
    }
}

proptest! {
    #![proptest_config(crate::abi::seeded(20_000))]

    #[test]
    fn requests_round_trip(request in requests()) {
        let frame = Frame::read(&mut &wire(request.encode())[..]).unwrap();
        prop_assert_eq!(Request::decode(&frame), Some(request));
    }

    /// Whatever the parser accepts is exactly the encoding of what it returns.
    #[test]
    fn damaged_messages_are_rejected_or_read_exactly(
        request in requests(),
        edits in vec((0..24usize, prop_oneof![0..12u8, any::<u8>()]), 0..4),
        tail in vec(any::<u8>(), 0..40),
        cut in prop_oneof![Just(usize::MAX), 0..64usize],
    ) {
        let mut bytes = [wire(request.encode()), tail].concat();
        for (at, value) in edits {
            let at = at % bytes.len();
            bytes[at] = value;
        }
        bytes.truncate(cut);
        if let Ok(frame) = Frame::read(&mut &bytes[..]) {
            prop_assert!(frame.payload.len() <= MAX_PAYLOAD);
            if let Some(request) = Request::decode(&frame) {
                prop_assert!(bytes.starts_with(&wire(request.encode())));
            }
            Reply::decode(frame);
        }
    }
}
