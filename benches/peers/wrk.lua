-- Arguments: the number of the first key, how many keys to cycle through, and the body.
-- The last line printed: responses, responses a second, p99 in milliseconds, failures, requests made.
local only_thread, first, keys, before, after
sent = 0 -- global, so that `done` can read the thread's

function setup(thread)
  only_thread = thread
end

function init(args)
  first, keys = tonumber(args[1]), tonumber(args[2])
  local headers = { ["Content-Type"] = "application/json", ["Idempotency-Key"] = "KEY" }
  before, after = wrk.format("POST", nil, headers, args[3]):match("^(.-)KEY(.*)$")
end

function request()
  sent = sent + 1
  return before .. string.format("5f0c3a52-9d1e-4b7a-8c26-%012x", first + sent % keys) .. after
end

function done(summary, latency)
  local errors, responses = summary.errors, summary.requests
  local failures = errors.status + errors.connect + errors.read + errors.write + errors.timeout
  local rate, p99 = responses / summary.duration * 1e6, latency:percentile(99) / 1e3
  print(responses, rate, p99, failures, only_thread:get("sent"))
end
