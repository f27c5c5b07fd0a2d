-- Writes the key's expiry again. That changes nothing, but `WAIT` speaks only for writes, and
-- after this one it covers what the script reads.

local expiry = redis.call('PEXPIRETIME', KEYS[1])
if expiry > 0 then
  redis.call('PEXPIREAT', KEYS[1], expiry)
end
