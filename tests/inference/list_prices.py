"""The expected costs, computed directly with genai-prices."""

import genai_prices

MOCK_OUTPUT_TOKENS = 5  # of every response of the loopback server


def compute_list_price(model, input_tokens, output_tokens):
    usage = genai_prices.Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    return float(genai_prices.calc_price(usage, model).total_price)


def compute_uncached_cost(calls):
    """Return the dollars for the loopback server's `calls`, without a prompt caching discount."""
    return sum(compute_list_price(call.body["model"], call.tokens, MOCK_OUTPUT_TOKENS) for call in calls)
