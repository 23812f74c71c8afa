"""What a call reports of bad lengths, starts and page ids, on either kind of device."""

import torch

from sdpa_graph.backends import mailbox


def outcome(call):
    """(result, message). The CPU gives one of the two, and a GPU its message afterwards."""
    try:
        # A GPU's backward pass would run on a thread that postpones nothing.
        with mailbox.postponed(), torch.autograd.set_multithreading_enabled(False):
            result = call()
    except ValueError as error:
        return None, str(error)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    try:
        mailbox.raise_pending()
    except ValueError as error:
        return result, str(error)
    return result, None
