#!lua flags=allow-oom
-- Completes an open record for its owner and returns 1, even on a full server. ARGV is: the owner,
-- the completed record from its checksum on, and the TTL.

local found = redis.call('GET', KEYS[1])
if found and #found > 95 and found:sub(1, 18) == '\1O' .. ARGV[1] then
  redis.call('SET', KEYS[1], '\1C' .. found:sub(3, 30) .. ARGV[2], 'PX', ARGV[3])
  return 1
end
return 0
