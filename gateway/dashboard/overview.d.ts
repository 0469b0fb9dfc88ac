// What the page reads of `GET /v1/overview`. See `protocol/src/cluster/vitals/`.

interface Overview {
  reported_by: string;
  time: string;
  nodes: Member[];
  events: ClusterEvent[];
  health: Health;
  outages: { node: string | null; from: string; to: string | null; known: boolean }[];
}

interface Health {
  state: string;
  conditions: { kind: string; severity: string; node: string | null; message: string }[];
}

interface Member {
  name: string;
  address: string;
  zone: string | null;
  state: string;
  vitals: Vitals | null;
}

interface Vitals {
  dashboard: string | null;
  clients: number;
  subscriptions: number;
  stored_bytes: number;
  full: boolean;
  ready: boolean;
  lags_known: boolean;
  lanes: {
    leader: string | null;
    stored_per_second: number;
    indexes: IndexSizes;
    schedule_overdue_seconds: number;
    awaiting_retry: number;
  }[];
  index_limits: IndexSizes;
  totals: { keyed: KeyedTotals };
  links: { to: string; up: boolean; via: string | null; round_trip_ms: number | null }[];
  laggards: { name: string; client: boolean; lag_seconds: number }[];
  stages: {
    name: string;
    active: { copy: string; path: string; workers: number } | null;
    standbys: number;
    lag_seconds: number | null;
  }[];
  recent: {
    published: number;
    delivered: number;
    latency_p50_ms: number | null;
    latency_p99_ms: number | null;
  };
}

interface IndexSizes {
  keys: number;
  conditional_topics: number;
  ids: number;
  schedules: number;
}

interface KeyedTotals {
  stored: number;
  duplicates: number;
  conflicts: number;
  refused: number;
  expired_keys: number;
  fired_schedules: number;
  denied_schedules: number;
  reads: number;
}

interface ClusterEvent {
  time: string;
  kind: string;
  node: string;
  user: string | null;
  message: string;
}
