def HTTPVLLMWeightSyncClient(base_url, timeout):
    return base_url
