"""AITER's MLA decode, over pages of one token."""

from tests.simulated.any_card.graphs import kernel
from tests.simulated.rocm_card.attention import attend, read, spans


@kernel
def mla_decode_fwd(
    q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
    sm_scale=None, logit_cap=0.0, q_scale=None, kv_scale=None, causal=True, **work_buffers,
):  # fmt: skip
    assert kv_buffer.shape[1] == 1
    query = q.float() * (q_scale if q.element_size() == 1 else 1)
    for rows, pages in zip(spans(qo_indptr), spans(kv_indptr), strict=True):
        latent = read(kv_buffer, kv_indices[pages], pages.stop - pages.start, kv_scale)
        value = latent[..., : o.shape[-1]]
        o[rows] = attend(query[rows], latent, value, sm_scale, causal, softcap=logit_cap)[0]
