use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Stage::*;
use super::*;

/// Models of one size, of which `capacity` fit on a GPU. Times are seconds after `zero`.
struct Host {
    zero: Instant,
    views: Vec<View>,
    capacity: usize,
    budget: Option<u64>,
    is_crowded: bool,
}

impl Host {
    fn new(stages: &[Stage], capacity: usize) -> Self {
        let zero = Instant::now();
        let view = |stage: &Stage| View {
            stage: *stage,
            gpus: [Uuid([1; 16])].into(),
            host_bytes: 10,
            idle: Some(Duration::from_secs(300)),
            min_stay: Duration::from_secs(5),
            eagerness: Eagerness::WhenQuiet,
            ..View::new(zero)
        };
        Self { zero, views: stages.iter().map(view).collect(), capacity, budget: None, is_crowded: false }
    }

    fn at(&self, second: u64) -> Instant {
        self.zero + Duration::from_secs(second)
    }

    fn want(&mut self, model: usize, second: u64) {
        self.views[model].waiting_since = self.views[model].waiting_since.or(Some(self.at(second)));
    }

    fn plan(&self, second: u64) -> Plan {
        let shortage = |model, leaving: &[usize]| {
            (neighbours(&self.views, model).len() - leaving.len() >= self.capacity).then(|| "full".to_owned())
        };
        plan(&self.views, self.at(second), self.budget, shortage, |_| self.is_crowded)
    }
}

#[test]
fn the_least_recently_used_model_leaves_once_its_stay_is_over() {
    let mut host = Host::new(&[Awake, Awake, Checkpointed], 2);
    host.views[0].last_used = host.at(1);
    host.want(2, 2);
    assert_eq!(host.plan(4), Plan::default());
    assert_eq!(host.plan(5).jobs, [(1, Job::Checkpoint)]);
    host.views[1].in_flight = 1;
    assert_eq!(host.plan(5).jobs, [(0, Job::Checkpoint)]);
    host.views[0].in_flight = 1;
    assert_eq!(host.plan(5), Plan { draining: vec![1], ..Plan::default() });
}

#[test]
fn an_idle_model_is_checkpointed_but_not_during_a_request_or_a_start() {
    let mut host = Host::new(&[Awake, Checkpointed], 2);
    assert_eq!((host.plan(299).jobs, host.plan(300).jobs), (vec![], vec![(0, Job::Checkpoint)]));
    host.views[1].stage = Busy(Job::Start);
    assert_eq!(host.plan(300), Plan::default());
    (host.views[1].stage, host.views[0].in_flight) = (Checkpointed, 1);
    assert_eq!(host.plan(300), Plan::default());
}

#[test]
fn no_model_is_checkpointed_for_a_model_that_would_still_not_fit() {
    let mut host = Host::new(&[Awake, Checkpointed], 0);
    host.want(1, 0);
    assert_eq!(host.plan(9), Plan { blocked: vec![(1, "full".to_owned())], ..Plan::default() });
}

#[test]
fn a_wait_on_one_gpu_holds_up_no_wake_on_another() {
    let mut host = Host::new(&[Awake, Checkpointed, Checkpointed], 1);
    host.views[2].gpus = [Uuid([2; 16])].into();
    host.want(1, 0);
    host.want(2, 1);
    assert_eq!(host.plan(2).jobs, [(2, Job::Wake)]);
}

#[test]
fn a_job_holds_up_only_its_own_gpu_and_only_a_start_does_so_for_long() {
    let mut host = Host::new(&[Checkpointed, Busy(Job::Start)], 1);
    host.want(0, 0);
    assert_eq!(host.plan(9), Plan::default());
    host.views[1].stage = Busy(Job::Checkpoint);
    assert_eq!((host.plan(2), host.plan(3).jobs), (Plan::default(), vec![(0, Job::Wake)]));
    (host.views[1].stage, host.views[1].gpus) = (Busy(Job::Start), [Uuid([2; 16])].into());
    assert_eq!(host.plan(0).jobs, [(0, Job::Wake)]);
}

#[test]
fn a_drain_outlasts_a_wake_but_not_a_start() {
    let mut host = Host::new(&[Awake, Checkpointed, Busy(Job::Wake)], 1);
    host.views[0].is_draining = true;
    host.want(1, 0);
    assert_eq!(host.plan(9).draining, [0]);
    host.views[2].stage = Busy(Job::Start);
    assert_eq!(host.plan(9), Plan::default());
}

#[test]
fn a_pinned_model_stays_and_a_higher_priority_goes_first_and_leaves_last() {
    let mut host = Host::new(&[Awake, Checkpointed], 2);
    host.views[0].is_pinned = true;
    assert_eq!(host.plan(999), Plan::default());
    host.views[1].is_pinned = true;
    assert_eq!(host.plan(0).jobs, [(1, Job::Wake)]);

    let mut host = Host::new(&[Checkpointed, Checkpointed], 1);
    host.views[1].priority = 1;
    host.want(0, 0);
    host.want(1, 1);
    assert_eq!(host.plan(2).jobs, [(1, Job::Wake)]);
    (host.views[1].stage, host.views[1].waiting_since, host.views[1].last_used) = (Awake, None, host.at(8));
    assert_eq!((host.plan(12), host.plan(13).jobs), (Plan::default(), vec![(1, Job::Checkpoint)]));
}

#[test]
fn eagerness_says_what_a_start_without_a_request_may_displace() {
    let mut host = Host::new(&[Awake, Down], 1);
    let mut jobs_with = |eagerness, last_used, second| {
        (host.views[1].eagerness, host.views[0].last_used) = (eagerness, host.at(last_used));
        host.plan(second).jobs.len()
    };
    assert_eq!([jobs_with(Eagerness::Never, 0, 99), jobs_with(Eagerness::IntoFreeRoom, 0, 99)], [0, 0]);
    assert_eq!([jobs_with(Eagerness::Soon, 24, 24), jobs_with(Eagerness::Soon, 25, 25)], [0, 1]);
    assert_eq!(jobs_with(Eagerness::WhenQuiet, 25, 25), 0);
}

#[test]
fn a_start_that_no_one_waits_for_displaces_only_an_unused_model() {
    let mut host = Host::new(&[Awake, Down], 1);
    host.views[0].last_used = host.at(8);
    assert_eq!((host.plan(10), host.plan(13).jobs), (Plan::default(), vec![(0, Job::Checkpoint)]));
    host.want(1, 9);
    assert_eq!(host.plan(10).jobs, [(0, Job::Checkpoint)]);
    host.views[1].load_after = host.at(11);
    assert_eq!(host.plan(10), Plan::default());
}

#[test]
fn images_go_to_the_store_oldest_first_and_before_another_is_fetched() {
    let mut host = Host::new(&[Awake, Checkpointed, Checkpointed, Stored], 1);
    (host.budget, host.views[1].last_used) = (Some(30), host.at(1));
    assert_eq!(host.plan(2), Plan::default());
    host.want(3, 2);
    assert_eq!(host.plan(2).jobs, [(2, Job::Store)]);
    host.views[2].stage = Busy(Job::Store);
    assert_eq!(host.plan(2), Plan::default());
    host.views[2].stage = Stored;
    assert_eq!(host.plan(2).jobs, [(3, Job::Fetch)]);
}

#[test]
fn a_context_that_was_kept_goes_last_and_only_when_its_room_is_needed() {
    let mut host = Host::new(&[Checkpointed, Checkpointed, Checkpointed, Awake], 4);
    (host.views[0].kept, host.views[1].kept, host.views[1].last_used) = (Some(0), Some(9), host.at(1));
    host.want(2, 2);
    assert_eq!(host.plan(2).jobs, [(2, Job::Wake)]);
    let frees =
        |model| Plan { jobs: vec![(model, Job::Checkpoint)], makes_room_for: Some(2), ..Plan::default() };
    host.is_crowded = true;
    assert_eq!(host.plan(2), frees(1));
    (host.is_crowded, host.capacity, host.views[1].kept) = (false, 3, Some(0));
    assert_eq!(host.plan(2), frees(0));
    host.capacity = 1;
    assert_eq!((host.plan(2), host.plan(5)), (Plan::default(), frees(3)));
}

#[test]
fn a_context_that_was_kept_goes_after_the_idle_time_and_before_a_move_to_the_store() {
    let mut host = Host::new(&[Checkpointed], 1);
    (host.views[0].kept, host.views[0].since) = (Some(0), host.at(200));
    let frees_all = Plan { jobs: vec![(0, Job::Checkpoint)], ..Plan::default() };
    assert_eq!((host.plan(299), &host.plan(300)), (Plan::default(), &frees_all));
    host.budget = Some(1);
    assert_eq!(host.plan(201), frees_all);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    /// Each job and each request takes a second.
    #[test]
    fn under_any_load_no_model_starves_or_loses_its_stay(
        load in prop::collection::vec(prop::bits::u8::masked(15), 200),
        capacity in 1..3usize,
        budget in prop::option::of(0..50u64),
    ) {
        let mut host = Host { budget, ..Host::new(&[Down; 4], capacity) };
        for (second, arrivals) in (0..).zip(load) {
            let now = host.at(second);
            (0..4).filter(|model| arrivals >> model & 1 == 1).for_each(|model| host.want(model, second));
            for view in &mut host.views {
                if let Busy(job) = view.stage {
                    let next = match job { Job::Start | Job::Wake => Awake, Job::Store => Stored, _ => Checkpointed };
                    (view.stage, view.since) = (next, now);
                }
                let is_served = view.stage == Awake && !view.is_draining && view.waiting_since.take().is_some();
                (view.in_flight, view.last_used) = if is_served { (1, now) } else { (0, view.last_used) };
                prop_assert!(view.waiting_since.is_none_or(|since| now - since < Duration::from_secs(40)));
            }
            let plan = host.plan(second);
            for (model, job) in plan.jobs {
                let view = &mut host.views[model];
                prop_assert!(job != Job::Checkpoint || (view.in_flight == 0 && now - view.since >= view.min_stay));
                view.stage = Busy(job);
            }
            (0..4).for_each(|model| host.views[model].is_draining = plan.draining.contains(&model));
            prop_assert!(models_where(&host.views, |view| view.stage == Awake).len() <= capacity);
        }
    }
}

#[test]
fn an_overdue_first_start_keeps_the_room_that_was_made_for_it() {
    let mut host = Host::new(&[Awake, Down], 1);
    (host.views[0].last_used, host.views[1].eagerness) = (host.at(24), Eagerness::Soon);
    assert_eq!((host.plan(24).jobs, host.plan(25).jobs), (vec![], vec![(0, Job::Checkpoint)]));
    host.views[0].stage = Checkpointed;
    host.want(0, 26);
    assert_eq!(host.plan(27).jobs, [(1, Job::Start)]);
}

#[test]
fn another_model_leaves_in_place_of_one_whose_parking_is_stuck() {
    let mut host = Host::new(&[Busy(Job::Checkpoint), Awake, Checkpointed], 1);
    host.want(2, 1);
    assert_eq!((host.plan(29).jobs, host.plan(30).jobs), (vec![], vec![(1, Job::Checkpoint)]));
}

#[test]
fn a_start_that_has_failed_displaces_no_model_for_a_while_and_then_only_for_a_request() {
    let mut host = Host::new(&[Awake, Down], 1);
    (host.views[1].eagerness, host.views[1].displace_after) = (Eagerness::IntoFreeRoom, host.at(20));
    assert_eq!(host.plan(20), Plan::default());
    host.want(1, 9);
    assert_eq!((host.plan(19).jobs, host.plan(20).jobs), (vec![], vec![(0, Job::Checkpoint)]));
    host.views[0].stage = Checkpointed;
    assert_eq!(host.plan(19).jobs, [(1, Job::Start)]);
    host.want(0, 18);
    assert_eq!(host.plan(19).jobs, [(0, Job::Wake)]);
}

#[test]
fn a_model_that_waits_behind_a_higher_priority_keeps_no_other_from_free_room() {
    let mut host = Host::new(&[Awake, Checkpointed, Checkpointed], 1);
    (host.views[0].priority, host.views[0].in_flight) = (1, 1);
    host.want(1, 0);
    host.want(2, 1);
    host.views[2].kept = Some(0);
    let plan_of = |host: &Host| {
        let only_2_fits = |model, leaving: &[usize]| (model == 1 && !leaving.contains(&0)).then(String::new);
        plan(&host.views, host.at(9), None, only_2_fits, |_| false)
    };
    assert_eq!(plan_of(&host).jobs, [(2, Job::Wake)]);
    (host.views[2].stage, host.views[2].waiting_since) = (Awake, None);
    assert_eq!(plan_of(&host), Plan::default());
}

#[test]
fn a_paused_model_wakes_to_finish_its_requests_before_it_follows_an_order() {
    for order in [Job::Checkpoint, Job::End] {
        let mut host = Host::new(&[Checkpointed], 1);
        (host.views[0].order, host.views[0].in_flight, host.views[0].kept) = (Some(order), 1, Some(0));
        host.want(0, 0);
        assert_eq!(host.plan(1).jobs, [(0, Job::Wake)]);
    }
}
