// The parts of the response to `GET /v1/graphs` that the dashboard uses.

interface Graph {
  name: string;
  state: string;
  promised_completeness: number | null;
  completeness: number | null;
  configuration: { index: number; count: number; rates: Record<string, number> } | null;
  sources: { name: string; topics: string[]; rate: number }[];
  operators: GraphOperator[];
  sinks: { name: string; topic: string; priority: number }[];
  edges: GraphEdge[];
  retiring: string[];
  agents: { name: string; host: string }[];
  problems: string[];
}

interface GraphOperator {
  name: string;
  uses: string | null;
  replicas: number;
  partitions: number;
  is_running: boolean;
  copies: { agent: string; role: string; partitions: Record<string, string> }[];
  measured_cost: number | null;
  measured_selectivity: number | null;
  capped: number;
  dead_letters: number;
}

interface GraphEdge {
  from: string;
  to: string;
  is_to_sink: boolean;
  rate: number;
  lag_seconds: number | null;
  shed: number;
  expired: number;
  late: number;
}
