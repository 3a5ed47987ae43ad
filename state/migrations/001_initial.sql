-- Runs on SQLite and PostgreSQL. {serial} is each one's auto-numbered key.
-- Times are epoch seconds; flags are 0 or 1.

CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- What one call submitted, shared by its jobs. Everything outside `sealed` is masked.
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,
    idempotency_key TEXT UNIQUE,
    num_jobs INTEGER NOT NULL,
    entrypoint TEXT,
    user_yaml TEXT NOT NULL,
    summary TEXT NOT NULL,
    sealed BYTEA NOT NULL
);

CREATE TABLE snapshot_uses (
    submission_id INTEGER NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (submission_id, hash)
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    user_name TEXT NOT NULL,
    user_hash TEXT NOT NULL,
    workspace TEXT NOT NULL,
    submitted_at DOUBLE PRECISION NOT NULL,
    submission_id INTEGER,
    rank INTEGER NOT NULL DEFAULT 0,
    priority INTEGER NOT NULL DEFAULT 0,
    status TEXT NOT NULL,
    schedule_state TEXT NOT NULL,
    end_at DOUBLE PRECISION,
    epoch INTEGER NOT NULL DEFAULT 0,
    owner TEXT,
    -- Has an attempt to see through, and no owner.
    orphaned INTEGER NOT NULL DEFAULT 0,
    faults INTEGER NOT NULL DEFAULT 0,
    -- Why the daemon is to end it as FAILED_CONTROLLER.
    condemned TEXT,
    task_logs_cleaned_at DOUBLE PRECISION,
    controller_logs_cleaned_at DOUBLE PRECISION,
    results_cleaned_at DOUBLE PRECISION,
    snapshots_cleaned_at DOUBLE PRECISION
);
CREATE INDEX jobs_by_user ON jobs (user_hash, id);
CREATE INDEX jobs_by_name ON jobs (name, id);
CREATE INDEX jobs_by_submission ON jobs (submission_id);
CREATE INDEX jobs_open ON jobs (id) WHERE schedule_state <> 'DONE';
CREATE INDEX jobs_inactive ON jobs (submitted_at) WHERE schedule_state = 'INACTIVE';
CREATE INDEX jobs_owned ON jobs (owner, status) WHERE owner IS NOT NULL;
CREATE INDEX jobs_orphaned ON jobs (id) WHERE orphaned = 1;
CREATE INDEX jobs_condemned ON jobs (id) WHERE condemned IS NOT NULL;
CREATE INDEX jobs_with_task_logs ON jobs (end_at, id)
    WHERE schedule_state = 'DONE' AND task_logs_cleaned_at IS NULL;
CREATE INDEX jobs_with_controller_logs ON jobs (end_at, id)
    WHERE schedule_state = 'DONE' AND controller_logs_cleaned_at IS NULL;
CREATE INDEX jobs_with_results ON jobs (end_at, id)
    WHERE schedule_state = 'DONE' AND results_cleaned_at IS NULL;
CREATE INDEX jobs_with_snapshots ON jobs (end_at, id)
    WHERE schedule_state = 'DONE' AND snapshots_cleaned_at IS NULL;

CREATE TABLE tasks (
    job_id INTEGER NOT NULL,
    task_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    requested TEXT NOT NULL,
    -- NULL if there is nothing to run.
    shape TEXT,
    has_callback INTEGER NOT NULL DEFAULT 0,
    max_wait DOUBLE PRECISION,
    give_up_at DOUBLE PRECISION,
    -- Set while it is in the queue, which this orders: by priority, then job id.
    turn BIGINT,
    -- Set while it backs off.
    not_before DOUBLE PRECISION,
    attempts INTEGER NOT NULL DEFAULT 0,
    recovery_count INTEGER NOT NULL DEFAULT 0,
    -- A `Retry`: the counters that bound restarts, and where to try next.
    retry TEXT,
    start_at DOUBLE PRECISION,
    running_since DOUBLE PRECISION,
    last_recovered_at DOUBLE PRECISION,
    end_at DOUBLE PRECISION,
    job_duration DOUBLE PRECISION NOT NULL DEFAULT 0,
    exit_code INTEGER,
    failure_reason TEXT,
    PRIMARY KEY (job_id, task_id)
);
CREATE INDEX tasks_by_status ON tasks (status, job_id);
CREATE INDEX tasks_queued ON tasks (shape, turn) WHERE turn IS NOT NULL AND not_before IS NULL;
CREATE INDEX tasks_backing_off ON tasks (not_before) WHERE not_before IS NOT NULL;
CREATE INDEX tasks_with_deadline ON tasks (give_up_at) WHERE give_up_at IS NOT NULL;

CREATE TABLE task_counts (
    user_hash TEXT NOT NULL,
    status TEXT NOT NULL,
    tasks BIGINT NOT NULL,
    PRIMARY KEY (user_hash, status)
);

CREATE TABLE job_counts (
    user_hash TEXT PRIMARY KEY,
    jobs BIGINT NOT NULL
);

-- What tasks ask for, stored once however many ask for the same.
CREATE TABLE shapes (
    hash TEXT PRIMARY KEY,
    demand TEXT NOT NULL
);

CREATE TABLE attempts (
    job_id INTEGER NOT NULL,
    task_id INTEGER NOT NULL,
    number INTEGER NOT NULL,
    key TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL,
    infra TEXT NOT NULL,
    -- The infra's settings at the time, so that an edited config cannot strand the machines.
    settings TEXT NOT NULL,
    machines TEXT NOT NULL,
    handle TEXT,
    created_at DOUBLE PRECISION NOT NULL,
    start_at DOUBLE PRECISION,
    end_at DOUBLE PRECISION,
    exit_code INTEGER,
    reason TEXT,
    -- What it waits for, or why it cannot be seen, while it is live.
    note TEXT,
    unknown_since DOUBLE PRECISION,
    -- Who must see to its machines: the job's `controller`, the `daemon`, or, once they are
    -- released, nobody.
    custodian TEXT,
    cleanup_at DOUBLE PRECISION,
    cleanup_tries INTEGER NOT NULL DEFAULT 0,
    cleanup_error TEXT,
    -- It is known to be stopped, and its output is home: only the release is left.
    collected INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (job_id, task_id, number)
);
CREATE INDEX attempts_held ON attempts (custodian, status) WHERE custodian IS NOT NULL;

-- Thousandths of a CPU, a GB or a GPU in use on each host that stoker shares out.
CREATE TABLE allocations (
    infra TEXT NOT NULL,
    host TEXT NOT NULL,
    resource TEXT NOT NULL,
    used BIGINT NOT NULL,
    PRIMARY KEY (infra, host, resource)
);

CREATE TABLE events (
    id {serial},
    job_id INTEGER NOT NULL,
    task_id INTEGER,
    at DOUBLE PRECISION NOT NULL,
    status TEXT,
    text TEXT NOT NULL,
    -- The JOB_STATUS values that the task's callback has yet to be run with.
    callbacks TEXT
);
CREATE INDEX events_by_job ON events (job_id, id);
CREATE INDEX events_undelivered ON events (job_id, id) WHERE callbacks IS NOT NULL;

CREATE TABLE infras (
    name TEXT PRIMARY KEY,
    settings TEXT NOT NULL,
    inventory TEXT,
    problem TEXT
);

CREATE TABLE host_marks (
    infra TEXT NOT NULL,
    host TEXT NOT NULL,
    drained INTEGER NOT NULL DEFAULT 0,
    problem TEXT,
    problem_until DOUBLE PRECISION NOT NULL DEFAULT 0,
    PRIMARY KEY (infra, host)
);

CREATE TABLE controllers (
    id TEXT PRIMARY KEY,
    version TEXT NOT NULL
);
