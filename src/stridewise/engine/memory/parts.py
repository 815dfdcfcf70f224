"""Count the bytes that one model takes on one rank, by part. benchmarks/memory.py compares them with real runs."""

import math
from dataclasses import dataclass

from stridewise.engine.learner.passes import LOGITS_AT_ONCE
from stridewise.engine.memory.batch import Batch
from stridewise.engine.memory.machine import Machine
from stridewise.engine.memory.shape import ModelShape
from stridewise.engine.model import varlen
from stridewise.engine.model.logprobs import logits_at_once
from stridewise.engine.model.packing import KEYS_AT_ONCE
from stridewise.engine.sampler.kv_cache import PAGE
from stridewise.engine.sampler.runner import PREFILL_TOKENS
from stridewise.engine.sampler.scheduler import MOST_ROWS
from stridewise.engine.sampler.token_sampling import LOGIT_ROWS
from stridewise.engine.settings import LearnerSettings

Parts = dict[str, float]

VLLM_TOKENS = 16_384
"""About the number of tokens that vLLM prefills at once."""
NF4_BYTES = 0.5625
"""A weight takes 4 bits, and 64 of them share a scale in float32."""
MOMENT_8BIT_BYTES = 2.03
"""The two moments of a weight in 8 bits, with their scales. Those of the embeddings and the head stay in float32."""
EXPORT_FILE_BYTES = 2 * 2**30
RECURRENCE_BYTES = 110
"""What transformers' gated delta rule saves for each token and value dimension: 102 in bfloat16 and 119 in float32."""
PADDING = 1.25
"""About how much SDPA's batches on a GPU grow by being padded to a few sizes."""


@dataclass(frozen=True)
class Footprint:
    """The memory of one model on one rank."""

    shape: ModelShape
    settings: LearnerSettings | None
    """How it trains, or None if it is frozen."""
    machine: Machine
    itemsize: int
    """The bytes of a number in the compute dtype."""
    sharded: bool = False
    """Whether a frozen model is sharded over the ranks. For one that trains, `settings` says that."""
    quantized: bool = False
    varlen: bool = False
    """Whether it attends through `varlen_attn`, and not through SDPA."""

    @property
    def shards(self) -> int:
        sharded = self.settings.is_sharded(self.machine.ranks) if self.settings else self.sharded
        return self.machine.ranks if sharded else 1

    @property
    def _full(self) -> bool:
        """Whether all its weights train. Otherwise the base stays in the compute dtype."""
        return self.settings is not None and not self.settings.lora

    def held(self, needs_reference: bool, shares_base: bool = False) -> Parts:
        """Return what stays on the device throughout a run."""
        shape = self.shape
        if not self._full:
            base = 0 if shares_base else self._frozen_base / self.shards
            return {"weights": base + self._trained, "optimizer": self._moments}
        weights = 4 * shape.base / self.shards
        return {"weights": weights, "optimizer": self._moments, "reference model": weights * needs_reference}

    def on_host(self) -> float:
        """Return the host's peak, which is in the load or in the export. Both map the model's files into memory."""
        shape = self.shape
        size = 4 if self._full else self.itemsize
        files = shape.stored_size * shape.base
        loaded = size * shape.base if self._full else self._frozen_base
        peak = loaded + files * (size != shape.stored_size or self.quantized)
        if self.settings:  # An export holds one file that it writes, and merges one tensor at a time in float32.
            peak = max(peak, files + min(files, EXPORT_FILE_BYTES) + 12 * shape.largest)
        return peak + Machine("cpu", 0).overhead(loaded)

    def decoding_copy(self, shares_base: bool = False) -> tuple[float, float]:
        """Return the built-in sampler's copy of the weights: what it keeps, and what it adds while it samples."""
        shape = self.shape
        half = self.itemsize == 2
        packs = half and self.machine.device == "cpu"  # oneDNN copies even a bfloat16 weight.
        whole = self.itemsize * shape.base + 4 * shape.trained * (not self._full) if self.shards > 1 else 0
        if not self._full:
            if self.machine.card:  # The adapter's 16-bit copy is fused into blocks, and stays for the CUDA graphs.
                return whole + 4 * shape.trained * half, 0
            packed = 2 * (shape.linear - shape.quantizable * self.quantized) * (packs and not shares_base)
            return whole + packed, 2 * shape.trained * half
        copied = packs or not whole if half else self.machine.device == "cpu" and not whole
        return whole, self.itemsize * shape.linear * copied

    def kv_cache(self, batch: Batch, rows: int) -> int:
        """Return the bytes of `rows` responses. On the fast path a group shares its prompt's whole pages."""
        page = varlen.PAGE if self.varlen else PAGE
        shared = batch.prompt // page * self.shape.fast
        groups = math.ceil(rows / batch.group_size)
        pages = groups * shared + rows * (math.ceil((batch.prompt + batch.response) / page) - shared)
        if self.varlen:  # A group keeps its prompt's last page too, and has one to spare. Padding rows have one.
            pages += 2 * groups + 1
        states = 4 * rows * (self.shape.layers - self.shape.kv_layers) * self.shape.recurrent_state
        return pages * page * self.kv_bytes_per_token + states

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.shape.kv_layers * self.shape.keys * self.itemsize

    def rows_in(self, cache: float, batch: Batch) -> int:
        """Count the responses that decode at once in a KV cache of this size."""
        return sum(self.kv_cache(batch, rows + 1) <= cache for rows in range(min(batch.rows, MOST_ROWS)))

    def decoding(self, batch: Batch, limit: float, keeps_ended: bool) -> Parts:
        """Return the built-in sampler's KV cache and buffers. SDPA needs a copy of one layer of that cache."""
        wanted = self.kv_cache(batch, batch.rows if keeps_ended else min(batch.rows, MOST_ROWS))
        cache = max(min(limit, wanted), self.kv_cache(batch, 1))
        prefilled = max(batch.prompt, min(PREFILL_TOKENS, batch.groups * batch.prompt))
        attention = 0 if self.varlen else 2 * cache / max(self.shape.kv_layers, 1)
        logits = self._logits(min(batch.rows, LOGIT_ROWS) * self.shape.vocabulary, self.itemsize)
        activations = max(prefilled * self._layer_buffers, attention) + self._dequantized
        return {"KV cache": cache, "activations": activations, "logits": logits}

    def kept_for_graphs(self, batch: Batch, limit: float) -> Parts:
        """Return what the built-in sampler holds besides its casts if it keeps its graphs, with a full pool."""
        padding_page = varlen.PAGE * self.kv_bytes_per_token
        pool = max(limit + padding_page, self.kv_cache(batch, 1))
        return {"KV cache": pool, "CUDA graphs": MOST_ROWS * self._layer_buffers + self._dequantized}

    def vllm(self, batch: Batch) -> Parts:
        """Return what vLLM takes besides its KV cache."""
        weights = self.itemsize * (self.shape.base + self.shape.trained * (not self._full))
        logits = 12 * min(batch.rows, MOST_ROWS) * self.shape.vocabulary
        return {"decoding copy": weights, "activations": VLLM_TOKENS * self._layer_buffers, "logits": logits}

    def scoring(self, batch: Batch, settings: LearnerSettings) -> Parts:
        """Return what a forward pass adds at its peak. `settings` give the size of a micro-batch."""
        shape = self.shape
        longest = batch.prompt + batch.response
        tokens = max(self._micro_batch(batch, settings), min(2, batch.rows) * longest)
        activations = tokens * (self._layer_activations + self._layer_buffers)
        gathered = 2 * self.itemsize * (shape.ends + shape.layer) if self.shards > 1 else 0
        return {"activations": activations, "logits": self._pass_logits(tokens), "temporary buffers": gathered}

    def update(self, batch: Batch) -> Parts:
        """Return what the learner adds at its peak, in a micro-batch after the first."""
        settings = self.settings
        assert settings, "a frozen model has no update"
        shape = self.shape
        size = self.itemsize
        full = self._full
        tokens = self._micro_batch(batch, settings)
        head = shape.vocabulary * shape.width
        logits = self._pass_logits(tokens)
        casts = 2 * (shape.linear - head) * (full and size == 2 and self.shards == 1)
        head_gradient = min(head, logits_at_once(self.machine.device))  # It is made a few rows at a time.
        # The head's buffers, which in bfloat16 include a cast and its gradient, are never there with a layer's.
        head_buffers = logits + 2 * (head + head_gradient) * (full and size == 2)
        layer = tokens * self._layer_activations + self._copied_for_sdpa(batch, settings, tokens)
        layer += self._attention_scores(batch, tokens)
        layer_buffers = max(tokens * self._layer_buffers, self._attention_buffers(batch, settings, tokens))
        last_logits = size * min(tokens * shape.vocabulary, LOGITS_AT_ONCE)  # They outlast the body's backward pass.
        layer_buffers += self._dequantized + last_logits
        recurrence = tokens * RECURRENCE_BYTES * shape.recurrent_values
        ends = tokens * shape.width * (4 if self.machine.card else 16)  # The final norm and the head save these.
        if settings.gradient_checkpointing:
            kept = tokens * 4 * shape.width * shape.layers + ends
            activations = kept + layer + recurrence
            peak = kept + max(head_buffers, layer_buffers + max(layer + recurrence, casts))
        else:
            activations = layer * shape.layers + recurrence * (shape.layers - shape.kv_layers) + ends
            peak = activations + casts + max(head_buffers, layer_buffers)
        if self.machine.card:  # On a CPU, freed logits stay in the heap.
            logits = min(logits, peak - activations)
        buffers = max(peak - activations - logits, 0)
        if self.shards > 1:  # FSDP gathers the embeddings, the head and a few layers, with their gradients.
            buffers += (8 * shape.ends + 4 * shape.layer if full else 2 * size * shape.ends) + 3 * size * shape.layer
        buffers += self._trained * bool(settings.target_kl)  # The weights from before the step are kept.
        return {"gradients": self._trained, "activations": activations, "logits": logits, "temporary buffers": buffers}

    @property
    def _trained(self) -> float:
        """Trained weights are float32, and adapters are never sharded."""
        return 4 * self.shape.trained / (self.shards if self._full else 1)

    @property
    def _moments(self) -> float:
        if not self.settings or self.settings.optimizer == "adamw":
            return 2 * self._trained
        in_float32 = self.shape.ends * self._full
        return 8 * in_float32 + MOMENT_8BIT_BYTES * (self.shape.trained - in_float32)

    @property
    def _frozen_base(self) -> float:
        in_4_bits = self.shape.quantizable * self.quantized
        return self.itemsize * (self.shape.base - in_4_bits) + NF4_BYTES * in_4_bits

    @property
    def _dequantized(self) -> int:
        """A matmul with a 4-bit weight holds that weight in the compute dtype."""
        return self.itemsize * self.shape.width * self.shape.inner * self.quantized

    def responses_in_a_pass(self, batch: Batch, settings: LearnerSettings) -> int:
        """Count the responses of a micro-batch. On the fast path a group's share their prompt."""
        tokens = self._micro_batch(batch, settings)
        if not self.shape.fast:
            return tokens // (batch.prompt + batch.response)
        groups, rest = divmod(tokens, batch.prompt + batch.group_size * batch.response)
        return groups * batch.group_size + max(rest - batch.prompt, 0) // batch.response

    def _micro_batch(self, batch: Batch, settings: LearnerSettings) -> int:
        """A response is never split. Off the fast path, each may have its own copy of the prompt."""
        budget = settings.micro_batch_on(self.machine.device, batch.prompt)
        prompts = batch.groups if self.shape.fast else batch.rows
        whole = prompts * batch.prompt + batch.rows * batch.response
        return max(batch.prompt + batch.response, min(budget, whole))

    def _keys_in_a_pass(self, batch: Batch, settings: LearnerSettings, tokens: int) -> int:
        """Attention gives each response its own copy of its prompt's keys."""
        return tokens + self.responses_in_a_pass(batch, settings) * batch.prompt

    def _copied_for_sdpa(self, batch: Batch, settings: LearnerSettings, tokens: int) -> float:
        """Return the bytes of the padded copies that a layer saves on a GPU, beyond one for each token."""
        if self.varlen or not (self.machine.card and self.shape.fast):
            return 0
        keys = self._keys_in_a_pass(batch, settings, tokens)
        queries = keys if batch.response >= batch.prompt else tokens  # A long response repeats its prompt's queries.
        return 2 * self.itemsize * self.shape.queries * (PADDING * (keys + queries) - 2 * tokens)

    def _attention_scores(self, batch: Batch, tokens: int) -> int:
        """A model that cannot use SDPA saves about three copies of a score for each head and each pair of tokens."""
        if not self.shape.eager:
            return 0
        heads = self.shape.queries // self.shape.head_size
        return 3 * self.itemsize * heads * tokens * (batch.prompt + batch.response)

    def _attention_buffers(self, batch: Batch, settings: LearnerSettings, tokens: int) -> int:
        """Return what `varlen_attn`'s backward pass needs briefly: copies of the keys, and sums in float32."""
        if not self.varlen:
            return 0
        keys = min(self._keys_in_a_pass(batch, settings, tokens), max(KEYS_AT_ONCE, batch.prompt + batch.response))
        return keys * (12 * self.shape.keys + 4 * self.shape.queries) + tokens * 4 * self.shape.queries

    def _pass_logits(self, tokens: int) -> float:
        """A pass computes its logits in chunks."""
        return self._logits(min(tokens * self.shape.vocabulary, LOGITS_AT_ONCE), self.itemsize)

    def _logits(self, count: int, size: int) -> float:
        """The softmax works on float32 copies of a few rows: three of these rows, and two of the rows before."""
        return size * count + 20 * min(count, logits_at_once(self.machine.device))

    @property
    def _layer_activations(self) -> int:
        """Return the bytes that a layer saves for the backward pass, for each token."""
        shape = self.shape
        size = self.itemsize
        norms = (8 if not self._full or shape.replaced_layers else 16) * shape.width
        mlp = (2 if shape.replaced_layers and self._full else 4) * shape.inner
        inputs = 10 * shape.width if size == 2 else 8 * shape.width  # Autocast copies an input for each matmul.
        head_norms = (4 + size) * (shape.queries + shape.keys) * shape.normed_heads
        output = size * shape.queries  # The output projection saves its input.
        if self.varlen:
            attention = 2 * size * (shape.queries + shape.keys)
            if self._full:  # The projection's input is the output that attention has saved. An adapter copies it.
                output = 0
            else:  # A frozen norm does not save its result.
                head_norms = 4 * (shape.queries + shape.keys) * shape.normed_heads
        elif self.machine.device == "cpu":  # It attends in float32.
            attention = 8 * (shape.queries + shape.keys)
        else:  # Grouped heads are repeated for SDPA.
            attention = 4 * size * shape.queries
        return norms + inputs + attention + head_norms + output + size * mlp

    @property
    def _layer_buffers(self) -> int:
        """Return the bytes that a layer needs only briefly, for each token."""
        return 3 * self.itemsize * self.shape.inner + 8 * self.shape.width
