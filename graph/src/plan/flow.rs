//! How inputs flow through a graph's operators when only some of them go on.

/// One operator, as the flow sees it.
#[derive(Clone, Debug)]
pub struct FlowNode {
    /// The operators that feed this one, all of which come before it.
    pub upstream: Vec<usize>,
    pub selectivity: f64,
    /// 1 if the operator's inputs count towards completeness, and otherwise 0.
    pub weight: f64,
}

/// The flows for `N` cases at once. In each, every operator goes on to a degree from 0 to 1.
#[derive(Clone, Debug, Default)]
pub struct Flow<const N: usize> {
    /// The inputs that reach each operator.
    pub inputs: Vec<[f64; N]>,
    /// How many inputs are processed, here and downstream, for each that an operator processes.
    pub values: Vec<[f64; N]>,
    outputs: Vec<[f64; N]>,
}

impl<const N: usize> Flow<N> {
    /// Computes `inputs`, from what the sources feed to each operator.
    pub fn push_inputs(&mut self, nodes: &[FlowNode], feeds: &[f64], on: &[[f64; N]]) {
        self.inputs.resize(nodes.len(), [0.0; N]);
        self.outputs.resize(nodes.len(), [0.0; N]);
        for (index, node) in nodes.iter().enumerate() {
            let mut inputs = [feeds[index]; N];
            for &upstream in &node.upstream {
                add(&mut inputs, &self.outputs[upstream]);
            }
            self.inputs[index] = inputs;
            for (input, on) in inputs.iter_mut().zip(&on[index]) {
                *input *= on * node.selectivity;
            }
            self.outputs[index] = inputs;
        }
    }

    /// Computes `values`.
    pub fn pull_values(&mut self, nodes: &[FlowNode], on: &[[f64; N]]) {
        self.values.clear();
        self.values.resize(nodes.len(), [0.0; N]);
        for (index, node) in nodes.iter().enumerate().rev() {
            let mut passed_back = on[index];
            for (value, passed) in self.values[index].iter_mut().zip(&mut passed_back) {
                // The cap keeps a value finite where huge selectivities follow an idle source.
                *value = (node.weight + node.selectivity * *value).min(1e200);
                *passed *= *value;
            }
            for &upstream in &node.upstream {
                add(&mut self.values[upstream], &passed_back);
            }
        }
    }
}

impl Flow<1> {
    /// Computes `inputs`, and returns how many of them are processed.
    pub fn processed(&mut self, nodes: &[FlowNode], feeds: &[f64], on: &[[f64; 1]]) -> f64 {
        self.push_inputs(nodes, feeds, on);
        let each = nodes.iter().zip(&self.inputs).zip(on);
        each.map(|((node, [inputs]), [on])| node.weight * inputs * on).sum()
    }

    /// How many more inputs are processed if this operator goes on than if it does not.
    pub fn influence(&self, operator: usize) -> f64 {
        self.inputs[operator][0] * self.values[operator][0]
    }
}

fn add<const N: usize>(sums: &mut [f64; N], terms: &[f64; N]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}
